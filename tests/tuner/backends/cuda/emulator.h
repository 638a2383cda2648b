// Runs CUDA C on the host: one fiber a thread, warp after warp, block after block.
// It includes no C++ header, because they would take longer to compile than any kernel.
#include <stddef.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __shared__ static __attribute__((section("emulated_shared")))
#define __builtin_assume(fact) ((fact) ? (void)0 : emulator::fail(emulator::FALSE_ASSUMPTION))
#define EXPORTED extern "C" __attribute__((visibility("default")))

#define VECTORS(name, T)                                                        \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                            \
  struct alignas(sizeof(T) > 4 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(char, signed char) VECTORS(uchar, unsigned char) VECTORS(short, short)
VECTORS(ushort, unsigned short)
VECTORS(int, int) VECTORS(longlong, long long) VECTORS(float, float) VECTORS(double, double)

#define UNARY(name, single) extern "C" double name(double); extern "C" float single(float);
UNARY(exp, expf) UNARY(log, logf) UNARY(sqrt, sqrtf) UNARY(tanh, tanhf) UNARY(erf, erff)
UNARY(fabs, fabsf) UNARY(floor, floorf) UNARY(rint, rintf) UNARY(sin, sinf) UNARY(cos, cosf)
extern "C" double fmod(double, double), copysign(double, double), fma(double, double, double);
extern "C" float fmaf(float, float, float);
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }

struct dim3 { unsigned x, y, z; };
static dim3 threadIdx, blockIdx, blockDim, gridDim;
extern "C" char __start_emulated_shared[], __stop_emulated_shared[];

namespace emulator {

enum Fault { NONE, DIVERGENT, OUT_OF_BOUNDS, MISALIGNED, FALSE_ASSUMPTION, BAD_LAUNCH, UNORDERED };
enum State { RUNNABLE, AT_SHUFFLE, AT_BARRIER, DONE };
constexpr unsigned MOST_THREADS = 1024, STACK = 128 << 10, POOL = 256 << 10;

struct Fiber { void* jump[5]; State state; bool made, turn; long long sent[2]; };

static Fiber fibers[MOST_THREADS];
static char stacks[MOST_THREADS][STACK] __align__(16);
static float4 pool[POOL / 16] __align__(1024);
static char never_empty __attribute__((section("emulated_shared"), used));
static void* scheduler[5];
static unsigned current, count;
static bool reversed;
static Fault fault;
static void (*kernel)(void**);
static void** parameters;

static void start_block(), end_interval();  // In emulator_ptx.h and emulator_banks.h
static void fail(Fault cause) { if (!fault) fault = cause; }

// swapcontext makes a system call each time, so it only starts a fiber.
__attribute__((noinline)) static void jump(void** to) { __builtin_longjmp(to, 1); }
__attribute__((noinline)) static void pass(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}
static void wait(State state) {
  fibers[current].state = state;
  pass(fibers[current].jump, scheduler);
}
static void live() {
  for (;;) { kernel(parameters); wait(DONE); }
}
__attribute__((noinline)) static void start() {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[current];
  context.uc_stack.ss_size = STACK;
  makecontext(&context, live, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}
static void resume(unsigned rank) {
  current = rank;
  threadIdx = {rank % blockDim.x, rank / blockDim.x % blockDim.y, rank / blockDim.x / blockDim.y};
  if (fibers[rank].made) return pass(scheduler, fibers[rank].jump);
  fibers[rank].made = true;
  start();
}

static unsigned nth(unsigned n, unsigned of) { return reversed ? of - 1 - n : n; }

// Every thread that exists must wait at the same kind of place.
static State common_state(unsigned first, unsigned end) {
  for (unsigned rank = first; rank < end; ++rank)
    if (fibers[rank].state != fibers[first].state) fail(DIVERGENT);
  return fibers[first].state;
}

static void run_block() {
  for (unsigned rank = 0; rank < count; ++rank) fibers[rank].turn = false;
  start_block();
  do {
    for (unsigned warp = 0, warps = (count + 31) / 32; warp < warps && !fault; ++warp) {
      const unsigned first = nth(warp, warps) * 32, lanes = count - first < 32 ? count - first : 32;
      do {
        for (unsigned lane = 0; lane < lanes; ++lane) resume(first + nth(lane, lanes));
      } while (common_state(first, first + lanes) == AT_SHUFFLE && !fault);
      end_interval();
    }
  } while (common_state(0, count) == AT_BARRIER && !fault);
}

static int launch(void (*body)(void**), const unsigned* grid, const unsigned* block,
                  unsigned shared_bytes, void** given) {
  gridDim = {grid[0], grid[1], grid[2]}, blockDim = {block[0], block[1], block[2]};
  kernel = body, parameters = given, fault = NONE, count = block[0] * block[1] * block[2];
  const unsigned blocks = grid[0] * grid[1] * grid[2];
  if (!blocks || !count || count > MOST_THREADS || shared_bytes > POOL - 64) return BAD_LAUNCH;
  for (unsigned n = 0; n < blocks && !fault; ++n) {
    const unsigned rank = nth(n, blocks);
    blockIdx = {rank % grid[0], rank / grid[0] % grid[1], rank / grid[0] / grid[1]};
    // All ones is a NaN, so a read of what nobody wrote shows in the result.
    __builtin_memset(__start_emulated_shared, 0xff, __stop_emulated_shared - __start_emulated_shared);
    __builtin_memset(pool, 0xff, shared_bytes + 64);
    run_block();
    for (unsigned at = shared_bytes; at < shared_bytes + 64; ++at)
      if (((unsigned char*)pool)[at] != 0xff) fail(OUT_OF_BOUNDS);
  }
  if (fault) for (Fiber& fiber : fibers) fiber.made = false;
  return fault;
}

template <size_t... N> struct Positions {};
template <class... T, size_t... N> void unpack(void (*f)(T...), void** p, Positions<N...>) {
  f(*(T*)p[N]...);
}
template <class... T> int parameters_of(void (*)(T...)) { return sizeof...(T); }
template <class... T> void call(void (*f)(T...), void** p) {
  unpack(f, p, Positions<__integer_pack(sizeof...(T))...>{});
}

}  // namespace emulator

inline void __syncthreads() { emulator::wait(emulator::AT_BARRIER); }

template <class T> T __shfl_xor_sync(unsigned, T value, unsigned lanes) {
  using namespace emulator;
  const bool turn = fibers[current].turn ^= true;
  __builtin_memcpy(&fibers[current].sent[turn], &value, sizeof value);
  wait(AT_SHUFFLE);
  if ((current ^ lanes) >= count) fail(DIVERGENT);
  else __builtin_memcpy(&value, &fibers[current ^ lanes].sent[turn], sizeof value);
  return value;
}

#include "emulator_banks.h"
#include "emulator_ptx.h"

// What the sanitizer calls. The thread is left where it is, so the access never happens.
extern "C" void __ubsan_handle_out_of_bounds(void*, void*) {
  emulator::fail(emulator::OUT_OF_BOUNDS), emulator::wait(emulator::DONE);
}
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) {
  emulator::fail(emulator::MISALIGNED), emulator::wait(emulator::DONE);
}

EXPORTED void emulator_set_reversed(int on) { emulator::reversed = on; }

#define ENTRY(name)                                                                            \
  EXPORTED int parameters_##name() { return emulator::parameters_of(name); }                   \
  EXPORTED int emulate_##name(const unsigned* grid, const unsigned* block, unsigned shared,    \
                              void** given) {                                                  \
    return emulator::launch([](void** p) { emulator::call(name, p); }, grid, block, shared, given); \
  }
