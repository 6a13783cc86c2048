// Real kernels, which cannot run here. Triton's are loaded and checked, and the counting mode counts their launches.
// Any other launch is an error, so that nothing is skipped in silence.
#include <elf.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <sstream>

#include "driver.h"

namespace emu {
namespace {

using Cubin = std::string;

cudaError_t refuse_kernel() {
  fprintf(stderr, "cuda emulator: a real kernel was launched, and cannot run\n");
  return fail(cudaErrorNotSupported);
}

CUresult launch_compiled(CUstream stream) {
  if (!is_counting()) {
    refuse_kernel();
    return CUresult(cudaGetLastError());  // the driver API leaves no error behind
  }
  return CUresult(enqueue(stream, [] { return Cost{.is_compiled = true}; }));
}

// A cubin runs on its own architecture, and on later ones of the same generation.
bool suits_the_card(const Elf64_Ehdr& header) {
  constexpr int ABI_OF_CUDA_13 = 8;
  int architecture = (header.e_ident[EI_ABIVERSION] >= ABI_OF_CUDA_13 ? header.e_flags >> 8 : header.e_flags) & 0xff;
  return architecture / 10 == number("CAPABILITY") / 10 && architecture <= number("CAPABILITY");
}

}  // namespace

extern "C" {

unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, void*) { return refuse_kernel(); }
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) { return refuse_kernel(); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) { return refuse_kernel(); }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const auto& header = *static_cast<const Elf64_Ehdr*>(image);
  if (memcmp(header.e_ident, ELFMAG, SELFMAG) || header.e_machine != EM_CUDA) return CUDA_ERROR_INVALID_IMAGE;
  if (!suits_the_card(header)) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  size_t bytes = header.e_shoff + header.e_shnum * header.e_shentsize;
  *module = reinterpret_cast<CUmodule>(new Cubin(static_cast<const char*>(image), bytes));
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char* path) {
  std::ostringstream content;
  if (!(content << std::ifstream(path).rdbuf())) return CUDA_ERROR_FILE_NOT_FOUND;
  return cuModuleLoadData(module, content.str().data());
}

CUresult cuModuleUnload(CUmodule module) {
  delete reinterpret_cast<Cubin*>(module);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = reinterpret_cast<CUfunction>(module);
  bool has_section = reinterpret_cast<Cubin*>(module)->find(std::string(".text.") + name + '\0') != Cubin::npos;
  return has_section ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = 0;
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = 1024;
  if (attribute == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = 32;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        CUstream stream, void**, void**) {
  return launch_compiled(stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction, void**, void**) {
  return launch_compiled(config->hStream);
}

// Triton's launcher links to these, and needs them only for a kernel that prints.
CUresult cuCtxGetLimit(size_t*, CUlimit) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_ERROR_NOT_SUPPORTED; }

}  // extern "C"
}  // namespace emu
