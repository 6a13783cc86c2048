// NCCL's collectives between the processes of one emulated machine, through files. Each blocks until all ranks join.
#define __CUDA_FP16_H__  // nccl.h includes these, and they need headers that no wheel has
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <fstream>
#include <map>
#include <random>
#include <sstream>
#include <vector>

#include "driver.h"

struct ncclComm {
  std::string name;
  int rank;
  int size;
  long calls = 0;
  std::map<int, long> sent, received;  // by peer

  std::string part_file(long call, int of) const {
    return emu::setting("STATE") + "/" + name + "-" + std::to_string(call) + "-" + std::to_string(of);
  }
  std::string message_file(long number, int from, int to) const {
    return part_file(number, from) + "-to-" + std::to_string(to);
  }
};

namespace emu {
namespace {

constexpr int TIMEOUT_SECONDS = 600;
constexpr size_t LARGEST_COUNTED_PAYLOAD = 256 * 1024;  // beyond it, the counting mode exchanges no floats
constexpr ncclDataType_t BFLOAT16 = ncclDataType_t(9);

using Parts = std::vector<std::string>;  // by rank

struct NcclError : std::runtime_error {
  ncclResult_t result;
  NcclError(ncclResult_t result, const std::string& message) : runtime_error(message), result(result) {}
};
std::string last_nccl_error;

ncclResult_t report(const NcclError& error) {
  last_nccl_error = error.what();
  return error.result;
}

struct Bfloat16 {
  uint16_t bits;
  Bfloat16(float value) {
    uint32_t all = std::bit_cast<uint32_t>(value);
    bits = (all + 0x7fff + (all >> 16 & 1)) >> 16;  // rounds to even
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

size_t size_of(ncclDataType_t type) { return std::vector<size_t>{1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1}.at(type); }

std::string describe(const std::string& operation, size_t bytes) {
  return operation + " of " + std::to_string(bytes) + " bytes";
}

void publish(const std::string& path, const std::string& description, const void* data, size_t bytes) {
  {
    std::ofstream file(path + "~");
    file << description << '\n';
    if (data) file.write(static_cast<const char*>(data), bytes);
  }
  rename((path + "~").c_str(), path.c_str());
}

// Ranks that disagree on a collective would hang or compute garbage. Here they fail.
std::string await(const std::string& path, const std::string& description) {
  for (time_t start = time(nullptr); access(path.c_str(), F_OK); usleep(2000)) {
    if (time(nullptr) - start > TIMEOUT_SECONDS) throw NcclError(ncclRemoteError, "no peer joined the " + description);
  }
  std::ifstream file(path);
  std::string theirs;
  getline(file, theirs);
  if (theirs != description) throw NcclError(ncclInvalidUsage, "this rank's " + description + " meets " + theirs);
  std::ostringstream data;
  data << file.rdbuf();
  return std::move(data).str();
}

Parts exchange(ncclComm_t comm, const std::string& description, const void* own, size_t bytes) {
  long call = comm->calls++;
  publish(comm->part_file(call, comm->rank), description, own, bytes);
  Parts parts;
  for (int rank = 0; rank < comm->size; rank++) {
    parts.push_back(await(comm->part_file(call, rank), description));
  }
  unlink(comm->part_file(call - 1, comm->rank).c_str());  // every rank has read it, or it would not have joined
  return parts;
}

ncclResult_t launch(cudaStream_t stream, Work work) {
  try {
    return enqueue(stream, std::move(work)) ? ncclUnhandledCudaError : ncclSuccess;
  } catch (const NcclError& error) {
    return report(error);
  }
}

struct Collective {
  const char* name;
  ncclDataType_t type;
  const void* from;  // null if this rank gives nothing
  size_t given;      // elements
  void* to;
  size_t taken;
  int rounds = 1;  // how often the whole buffer travels around the ring
  std::function<void(const Parts&)> combine;
};

ncclResult_t run(const Collective& call, ncclComm_t comm, cudaStream_t stream) {
  return launch(stream, [call, comm] {
    size_t size = size_of(call.type);
    size_t whole = std::max(call.given, call.taken) * size;
    bool is_skipped = is_counting() && call.type >= ncclFloat16 && whole > LARGEST_COUNTED_PAYLOAD;
    size_t bytes = call.given * size;
    Parts parts = exchange(comm, describe(call.name, bytes), is_skipped ? nullptr : call.from, bytes);
    if (is_skipped) {
      blank(call.to, call.taken * size);
    } else {
      call.combine(parts);
    }
    return Cost{.exchanged_bytes = comm->size > 1 ? long(call.rounds * whole) : 0};
  });
}

template <class Value, class Sum>
void reduce_as(const Parts& parts, size_t first, size_t count, ncclRedOp_t op, void* to) {
  for (size_t i = 0; i < count; i++) {
    auto of_rank = [&](size_t rank) { return Sum(reinterpret_cast<const Value*>(parts[rank].data())[first + i]); };
    Sum all = of_rank(0);
    for (size_t rank = 1; rank < parts.size(); rank++) {
      if (op == ncclMax) {
        all = std::max(all, of_rank(rank));
      } else if (op == ncclMin) {
        all = std::min(all, of_rank(rank));
      } else if (op == ncclProd) {
        all *= of_rank(rank);
      } else {
        all += of_rank(rank);
      }
    }
    static_cast<Value*>(to)[i] = Value(op == ncclAvg ? all / Sum(parts.size()) : all);
  }
}

// The rank takes the reduced elements from `first` on.
ncclResult_t run_reduction(Collective call, size_t first, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  static constexpr decltype(&reduce_as<float, float>) by_type[] = {
      reduce_as<int8_t, long>,   reduce_as<uint8_t, long>,  reduce_as<int32_t, long>,   reduce_as<uint32_t, long>,
      reduce_as<long, long>,     reduce_as<size_t, size_t>, reduce_as<_Float16, float>, reduce_as<float, float>,
      reduce_as<double, double>, reduce_as<Bfloat16, float>};
  if (call.type > BFLOAT16) return report({ncclInvalidArgument, "the emulator cannot reduce this type"});
  call.combine = [=](const Parts& parts) { by_type[call.type](parts, first, call.taken, op, call.to); };
  return run(call, comm, stream);
}

ncclResult_t refuse(const std::string& name) { return report({ncclInvalidUsage, "the emulator has no " + name}); }

}  // namespace

extern "C" {

const char* ncclGetLastError(ncclComm_t) { return last_nccl_error.c_str(); }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  snprintf(id->internal, sizeof id->internal, "nccl-%d-%x", getpid(), std::random_device()());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  *comm = new ncclComm{id.internal, rank, size};
  cudaDeviceProp card;
  if (cudaGetDeviceProperties(&card, current_device())) return ncclUnhandledCudaError;
  try {
    Parts cards = exchange(*comm, "init", &card.uuid, sizeof card.uuid);
    if (std::ranges::count(cards, cards[rank]) == 1) return ncclSuccess;
    return report({ncclInvalidUsage, "Duplicate GPU detected : rank " + std::to_string(rank) + " shares its device"});
  } catch (const NcclError& error) {
    return report(error);
  }
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return ncclCommInitRank(comm, size, id, rank);
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  *error = ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommAbort(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclGroupStart() { return ncclSuccess; }
ncclResult_t ncclGroupEnd() { return ncclSuccess; }

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return run_reduction({"all-reduce", type, from, count, to, count, /*rounds=*/2}, 0, op, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  Collective call{"reduce-scatter", type, from, count * comm->size, to, count};
  return run_reduction(call, count * comm->rank, op, comm, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  Collective call{"all-gather", type, from, count, to, count * comm->size};
  call.combine = [to](const Parts& parts) {
    void* next = to;
    for (const std::string& part : parts) {
      next = mempcpy(next, part.data(), part.size());
    }
  };
  return run(call, comm, stream);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  Collective call{"broadcast", type, comm->rank == root ? from : nullptr, count, to, count};
  call.combine = [=](const Parts& parts) { memcpy(to, parts[root].data(), parts[root].size()); };
  return run(call, comm, stream);
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  size_t bytes = count * size_of(type);
  return launch(stream, [=] {
    publish(comm->message_file(comm->sent[peer]++, comm->rank, peer), describe("message", bytes), from, bytes);
    return Cost{.exchanged_bytes = long(bytes)};
  });
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * size_of(type);
  return launch(stream, [=] {
    std::string path = comm->message_file(comm->received[peer]++, peer, comm->rank);
    await(path, describe("message", bytes)).copy(static_cast<char*>(to), bytes);
    unlink(path.c_str());
    return Cost{};
  });
}

// The real library must not be given an emulated communicator.

ncclResult_t ncclReduce(const void*, void*, size_t, ncclDataType_t, ncclRedOp_t, int, ncclComm_t, cudaStream_t) {
  return refuse("ncclReduce");
}

ncclResult_t ncclAlltoAll(const void*, void*, size_t, ncclDataType_t, ncclComm_t, cudaStream_t) {
  return refuse("ncclAlltoAll");
}

ncclResult_t ncclCommSplit(ncclComm_t, int, int, ncclComm_t*, ncclConfig_t*) { return refuse("ncclCommSplit"); }

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t*, void*, ncclDataType_t, ncclScalarResidence_t, ncclComm_t) {
  return refuse("ncclRedOpCreatePreMulSum");
}

}  // extern "C"
}  // namespace emu
