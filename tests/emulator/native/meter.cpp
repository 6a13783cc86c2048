// What a process has asked of the device, and the clock of the counting mode.
//
// That clock is a stand-in, so that code which compares timings chooses as it would on a GPU. The host pays for each
// launch, and runs ahead of the device until it waits. The device runs one kernel at a time, at a share of its data
// sheet's rates. Nothing else takes time.
#include <algorithm>
#include <chrono>

#include "driver.h"

namespace emu {
namespace {

constexpr double LAUNCH_SECONDS = 10e-6;  // for Python, the dispatcher and the driver together
constexpr double SHORTEST_KERNEL_SECONDS = 2e-6;
constexpr double READING_SECONDS = 1e-6;  // so that no interval is empty
constexpr double SHARE_OF_PEAK = 0.7;
constexpr double LINK_BYTES_PER_SECOND = 100e9;

std::mutex meter_lock;
long totals[COUNTERS];
double host_clock = 0;
double device_clock = 0;  // when the queued work ends

double seconds_of(const Cost& cost) {
  static const double flops_per_second = number("TFLOPS") * 1e12 * SHARE_OF_PEAK;
  static const double bytes_per_second = number("GB_PER_SECOND") * 1e9 * SHARE_OF_PEAK;
  return std::max({SHORTEST_KERNEL_SECONDS, cost.flops / flops_per_second, cost.bytes / bytes_per_second,
                   cost.exchanged_bytes / LINK_BYTES_PER_SECOND});
}

}  // namespace

bool is_counting() {
  static const bool is_on = number("COUNTING");
  return is_on;
}

void count(Counter counter) {
  std::lock_guard held(meter_lock);
  totals[counter]++;
  host_clock += LAUNCH_SECONDS;
}

void count_work(const Cost& cost, bool is_replayed) {
  if (!cost.is_launch) return;
  std::lock_guard held(meter_lock);
  totals[is_replayed ? REPLAYED_LAUNCHES : LAUNCHES]++;
  totals[COMPILED_LAUNCHES] += cost.is_compiled;
  totals[FLOPS] += cost.flops;
  totals[EXCHANGED_BYTES] += cost.exchanged_bytes;
  if (!is_replayed) host_clock += LAUNCH_SECONDS;
  device_clock = std::max(device_clock, host_clock) + seconds_of(cost);
}

double device_seconds() {
  if (!is_counting()) return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
  std::lock_guard held(meter_lock);
  host_clock += READING_SECONDS;
  return std::max(device_clock, host_clock);
}

void wait_until(double seconds) {
  std::lock_guard held(meter_lock);
  host_clock = std::max(host_clock, seconds);
}

extern "C" long emu_total(int counter) { return totals[counter]; }

extern "C" double emu_host_seconds() {
  std::lock_guard held(meter_lock);
  host_clock += READING_SECONDS;
  return host_clock;
}

}  // namespace emu
