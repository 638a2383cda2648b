// The PTX instructions that kernels use. `emulator.py` turns each asm statement into a call here.
//
// What runs in the background does so as late as it may, and a copy spoils its target at once: so
// a missing wait reads NaN, and so does a slot that is refilled too early.
//
// Fragments are placed by the layouts of NVIDIA's CuTe (nvidia-cutlass 4.2), as shapes and strides
// from a thread and its value to a column-major position. The generator has formulas of its own.
namespace ptx {
using namespace emulator;

enum Type { f16, bf16, tf32, s8, u8, f32, s32, u32 };
struct Layout { int shape[6], stride[6]; };
constexpr Layout A[] = {  // By the bytes of an element, halved
    {{4, 8, 4, 2, 2}, {64, 1, 16, 8, 256}}, {{4, 8, 2, 2, 2}, {32, 1, 16, 8, 128}}, {{4, 8, 2, 2}, {16, 1, 8, 64}}};
constexpr Layout B[] = {
    {{4, 8, 4, 2}, {32, 1, 8, 128}}, {{4, 8, 2, 2}, {16, 1, 8, 64}}, {{4, 8, 2}, {8, 1, 32}}};
constexpr Layout C = {{4, 8, 2, 2}, {32, 1, 16, 8}};
constexpr Layout GROUP_C = {{4, 8, 4, 2, 2, 32}, {128, 1, 16, 64, 8, 512}};
// From a thread and its 16-bit value to the thread that named the row, times 8, and the column.
constexpr Layout LOADED = {{32, 2, 4}, {2, 1, 64}}, TRANSPOSED = {{4, 8, 2, 4}, {16, 1, 8, 64}};

UNSEEN static int position(const Layout& layout, int index) {
  int at = 0;
  for (int n = 0; index; index /= layout.shape[n++]) at += index % layout.shape[n] * layout.stride[n];
  return at;
}
constexpr int bytes(Type type) { return type == s8 || type == u8 ? 1 : type <= bf16 ? 2 : 4; }
UNSEEN static double element(Type type, const void* at, int n) {
  switch (type) {
    case f16: return ((const _Float16*)at)[n];
    case bf16: return __int_as_float(((const unsigned short*)at)[n] << 16);
    case s8: return ((const signed char*)at)[n];
    case u8: return ((const unsigned char*)at)[n];
    default: return __int_as_float(((const int*)at)[n] & ~0x1fff);
  }
}
static void add(float& sum, double part) { sum += part; }
static void add(int& sum, double part) { sum = (unsigned)sum + (unsigned)(int)part; }

// Shared addresses are offsets. A kernel has either static or dynamic shared memory.
static char* window;
UNSEEN static char* shared(unsigned address, unsigned alignment) {
  if (address % alignment) fail(MISALIGNED);
  return window + address;
}

struct Copy { char* to; const char* from; int size, valid; };
struct Product { void (*run)(const Product&); void* sums; int count; unsigned long long a, b; int flips[2]; };
template <class Work, int MOST> struct Background {
  Work work[MOST];
  int groups[MOST], started, done, committed;
  void start(Work next) {
    if (started - done == MOST) return fail(BAD_LAUNCH);
    groups[started % MOST] = committed, work[started++ % MOST] = next;
  }
  template <class Land> void wait(int left, Land land) {
    while (done < started && groups[done % MOST] < committed - left) land(work[done++ % MOST]);
  }
};
struct Pending { Background<Copy, 2048> copies; Background<Product, 128> products; bool unpublished; };
static Pending pending[MOST_THREADS];

UNSEEN static void cp_async(unsigned to, const void* from, int size, int valid) {
  if (valid < 0 || valid > size) fail(OUT_OF_BOUNDS);
  if (valid && (size_t)from % size) fail(MISALIGNED);
  touch(__builtin_return_address(0), shared(to, size), size);
  for (int n = 0; n < size; ++n) window[to + n] = -1;
  pending[current].copies.start({window + to, (const char*)from, size, valid});
}
static void cp_async_commit_group() { ++pending[current].copies.committed; }
UNSEEN static void land(const Copy& copy) {
  for (int n = 0; n < copy.size; ++n) copy.to[n] = n < copy.valid ? copy.from[n] : 0;
  pending[current].unpublished = true;
}
static void cp_async_wait_group(int left) { pending[current].copies.wait(left, land); }
static void fence_proxy_async() { pending[current].unpublished = false; }

UNSEEN static void ldmatrix(bool transposed, int* const (&to)[4], unsigned row) {
  static unsigned short rows[2][32][8];
  auto& all = rows[fibers[current].turn ^= true];
  touch(__builtin_return_address(0), shared(row, 16), 16);
  for (int n = 0; n < 8; ++n) all[current % 32][n] = ((unsigned short*)(window + row))[n];
  wait(AT_SHUFFLE);
  for (int n = 0; n < 8; ++n)
    ((unsigned short*)to[n / 2])[n % 2] = ((unsigned short*)all)[position(transposed ? TRANSPOSED : LOADED, current % 32 + 32 * n)];
}

template <class Sum>
UNSEEN static void mma(Type first, Type second, Sum* const (&d)[4], const int (&a)[4], const int (&b)[2], Sum* const (&c)[4]) {
  static double matrices[2][2][16 * 32];
  auto& [left, right] = matrices[fibers[current].turn ^= true];
  const int lane = current % 32, size = bytes(first);
  for (int n = 0; n < 16 / size; ++n) left[position(A[size / 2], lane + 32 * n)] = element(first, a, n);
  for (int n = 0; n < 8 / size; ++n) right[position(B[size / 2], lane + 32 * n)] = element(second, b, n);
  wait(AT_SHUFFLE);
  for (int n = 0; n < 4; ++n) {
    const int at = position(C, lane + 32 * n);
    double sum = 0;
    for (int k = 0; k < 32 / size; ++k) sum += left[at % 16 + 16 * k] * right[at / 16 + 8 * k];
    add(*d[n] = *c[n], sum);
  }
}

// An element of the matrix in shared memory that a descriptor stands for.
static double described(Type type, unsigned long long descriptor, bool flipped, int side, int k) {
  const int row = 256 >> (descriptor >> 62), size = bytes(type);
  const int leading = (descriptor >> 16 & 0x3fff) * 16, stride = (descriptor >> 32 & 0x3fff) * 16;
  unsigned at = (descriptor & 0x3fff) * 16;
  if (flipped) at += side * size % row + side * size / row * leading + k % 8 * row + k / 8 * stride;
  else at += side % 8 * row + side / 8 * stride + k * size;
  return element(type, window + (at ^ (at >> 3 & (row - 16))), 0);
}
template <Type FIRST, Type SECOND, class Sum> static void multiply(const Product& p) {
  for (int n = 0; n < p.count; ++n) {
    const int at = position(GROUP_C, current % 128 + 128 * n);
    double sum = 0;
    for (int k = 0; k < 32 / bytes(FIRST); ++k)
      sum += described(FIRST, p.a, p.flips[0], at % 64, k) * described(SECOND, p.b, p.flips[1], at / 64, k);
    add(((Sum*)p.sums)[n], sum);
  }
}
template <Type FIRST, Type SECOND, class Sum, int N>
static void wgmma(Sum* const (&d)[N], unsigned long long a, unsigned long long b, int adds, int = 1, int = 1,
                  int flip_a = 0, int flip_b = 0) {
  if (pending[current].unpublished || adds != 1 || d[N - 1] != d[0] + N - 1) fail(UNORDERED);
  pending[current].products.start({multiply<FIRST, SECOND, Sum>, d[0], N, a, b, {flip_a, flip_b}});
}
static void wgmma_fence() {}
static void wgmma_commit_group() { ++pending[current].products.committed; }
static void wgmma_wait_group(int left) {
  pending[current].products.wait(left, [](const Product& product) { product.run(product); });
}

static void dp4a(Type first, Type second, int& d, int a, int b, int c) {
  double sum = 0;
  for (int n = 0; n < 4; ++n) sum += element(first == s32 ? s8 : u8, &a, n) * element(second == s32 ? s8 : u8, &b, n);
  add(d = c, sum);
}
static void cvt(float& to, unsigned short from) { to = __builtin_bit_cast(_Float16, from); }
static void cvt(unsigned short& to, float from) { to = __builtin_bit_cast(unsigned short, (_Float16)from); }

}  // namespace ptx

static void emulator::start_block() {
  for (unsigned rank = 0; rank < count; ++rank) {
    ptx::Pending& own = ptx::pending[rank];
    own.copies.done = own.copies.started = own.products.done = own.products.started = 0;
    own.unpublished = false;
  }
}

inline size_t __cvta_generic_to_shared(const void* at) {
  const bool dynamic = at >= emulator::pool && at < emulator::pool + emulator::POOL / 16;
  ptx::window = dynamic ? (char*)emulator::pool : __start_emulated_shared;
  if (!dynamic && (at < __start_emulated_shared || at >= __stop_emulated_shared))
    emulator::fail(emulator::OUT_OF_BOUNDS), emulator::wait(emulator::DONE);
  return (const char*)at - ptx::window;
}
