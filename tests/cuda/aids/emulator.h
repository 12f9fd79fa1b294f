// Runs a CUDA kernel's source on the CPU. Blocks run one after another, and threads take turns at barriers.
// Without C++'s own declarations, it builds several times as fast.
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static

struct alignas(16) uint4 { unsigned x, y, z, w; };
static struct { unsigned x; } threadIdx, blockIdx;

namespace emulator {

constexpr unsigned kThreads = 256, kLanes = 32, kStack = 1 << 16;

struct Barrier { unsigned waiting, round; };

static Barrier block_barrier, warp_barriers[kThreads / kLanes];
static ucontext_t scheduler, fibres[kThreads], *running;
static char stacks[kThreads][kStack];
static unsigned started, shuffles[kThreads];
static bool is_reversed, has_moved, has_ended;
static void (*body)();

static void wait(Barrier& barrier, unsigned count) {
  const unsigned round = barrier.round, thread = threadIdx.x;
  has_moved = true;
  if (++barrier.waiting == count) barrier = {0, round + 1};
  while (barrier.round == round) swapcontext(running, &scheduler);
  threadIdx.x = thread;
}

// One fibre goes on to the next thread when it can, so a kernel with no barrier needs no other.
static void run_threads() {
  while (started < kThreads) {
    threadIdx.x = is_reversed ? kThreads - 1 - started : started;
    ++started;
    body();
  }
  has_moved = has_ended = true;
}

// False if some threads wait at a barrier that the others never reach.
static bool run_block() {
  ucontext_t* live[kThreads];
  unsigned count = 0;
  auto resume = [](ucontext_t* fibre) {
    has_ended = false;
    swapcontext(&scheduler, running = fibre);
    return !has_ended;
  };
  started = 0;
  memset(shuffles, 0, sizeof(shuffles));
  while (started < kThreads) {
    ucontext_t* fibre = &fibres[count];
    getcontext(fibre);
    fibre->uc_stack.ss_sp = stacks[count], fibre->uc_stack.ss_size = kStack, fibre->uc_link = &scheduler;
    makecontext(fibre, run_threads, 0);
    if (resume(fibre)) live[count++] = fibre;
  }
  while (count) {
    unsigned left = 0;
    has_moved = false;
    for (unsigned i = 0; i < count; ++i) {
      if (resume(live[i])) live[left++] = live[i];
    }
    if (!has_moved) return false;
    count = left;
  }
  return true;
}

template <class Launch>
static bool run(void (*kernel)(Launch), const void* given, unsigned blocks, bool reversed) {
  static Launch argument;
  static void (*entry)(Launch);
  memcpy(&argument, given, sizeof(argument));
  entry = kernel, body = [] { entry(argument); }, is_reversed = reversed;
  for (unsigned block = 0; block < blocks; ++block) {
    blockIdx.x = reversed ? blocks - 1 - block : block;
    if (!run_block()) return false;
  }
  return true;
}

// The kernels' only inline assembly converts between a `value` and the `bits` of a half.
static void convert(const char* instruction, float& value, unsigned short& bits) {
  if (strstr(instruction, "cvt.f32.f16")) {
    value = __builtin_bit_cast(_Float16, bits);
  } else {
    bits = __builtin_bit_cast(unsigned short, static_cast<_Float16>(value));
  }
}

}  // namespace emulator

// What the stand-in driver calls.
#define EXPORT(kernel)                                                                                      \
  extern "C" [[gnu::visibility("default")]] bool run(const void* argument, unsigned blocks, bool reversed) { \
    return emulator::run(kernel, argument, blocks, reversed);                                               \
  }

#define asm(...) emulator::convert(#__VA_ARGS__, value, bits)

static void __syncthreads() { emulator::wait(emulator::block_barrier, emulator::kThreads); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  // A thread may be one shuffle ahead of the one that it trades with.
  static T offered[2][emulator::kThreads];
  T* offers = offered[emulator::shuffles[threadIdx.x]++ % 2];
  offers[threadIdx.x] = value;
  emulator::wait(emulator::warp_barriers[threadIdx.x / emulator::kLanes], emulator::kLanes);
  return offers[threadIdx.x ^ distance];
}

template <class T>
T __ldg(const T* from) { return *from; }

static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
#define __fadd_rn(a, b) ((a) + (b))
#define __dadd_rn(a, b) ((a) + (b))
#define __fsub_rn(a, b) ((a) - (b))
#define __dsub_rn(a, b) ((a) - (b))
#define __fmul_rn(a, b) ((a) * (b))
#define __dmul_rn(a, b) ((a) * (b))
static float rsqrtf_on_cpu(float a) { return 1 / sqrtf(a); }
static double rsqrt_on_cpu(double a) { return 1 / sqrt(a); }
// Newer C libraries have these names.
#define rsqrtf rsqrtf_on_cpu
#define rsqrt rsqrt_on_cpu
#define rsqrt_on_cpuf rsqrtf_on_cpu
