// Counts bank conflicts. With COUNT_BANKS, g++'s thread sanitizer reports every access to us.
// A warp's n-th accesses since its last barrier count as one instruction, if they are from one place.
namespace emulator {

static long long accesses, conflicts;

#ifdef COUNT_BANKS
#define UNSEEN __attribute__((no_sanitize("thread", "bounds", "alignment")))
struct Access { const void* place; size_t address, size; };
constexpr unsigned MOST_ACCESSES = 1 << 16;
static Access logs[32][MOST_ACCESSES];
static unsigned logged[32];

UNSEEN static void touch(const void* place, const void* at, size_t size) {
  const bool is_static = at >= __start_emulated_shared && at < __stop_emulated_shared;
  if (!is_static && (at < pool || at >= pool + POOL / 16)) return;
  if (logged[current % 32] == MOST_ACCESSES) return fail(BAD_LAUNCH);
  logs[current % 32][logged[current % 32]++] = {place, (size_t)at, size};
}

// Lanes are served in groups that ask for 128 bytes. Each further word in one bank is a conflict.
UNSEEN static void end_interval() {
  for (unsigned n = 0; n < logged[0]; ++n) {
    const Access& lead = logs[0][n];
    const unsigned group = lead.size > 4 ? 128 / lead.size : 32;
    for (unsigned first = 0; first < 32; first += group) {
      size_t words[32][32];
      unsigned counts[32] = {}, most = 1;
      for (unsigned lane = first; lane < first + group; ++lane) {
        const Access& own = logs[lane][n];
        if (n >= logged[lane] || own.place != lead.place) continue;
        for (size_t word = own.address / 4; word <= (own.address + own.size - 1) / 4; ++word) {
          unsigned seen = 0, &count = counts[word % 32];
          while (seen < count && words[word % 32][seen] != word) ++seen;
          if (seen == count) words[word % 32][count++] = word;
          most = count > most ? count : most;
        }
      }
      conflicts += most - 1;
    }
    ++accesses;
  }
  for (unsigned& count : logged) count = 0;
}

#define SEES(kind, size) \
  extern "C" UNSEEN void __tsan_##kind##size(void* at) { touch(__builtin_return_address(0), at, size); }
#define SEES_ALL(kind)                                                               \
  SEES(kind, 1) SEES(kind, 2) SEES(kind, 4) SEES(kind, 8) SEES(kind, 16)             \
  extern "C" UNSEEN void __tsan_##kind##_range(void* at, size_t size) {              \
    touch(__builtin_return_address(0), at, size);                                    \
  }
SEES_ALL(read) SEES_ALL(write)
extern "C" UNSEEN void __tsan_init() {}
#else
#define UNSEEN
static void touch(const void*, const void*, size_t) {}
static void end_interval() {}
#endif

}  // namespace emulator

EXPORTED long long emulator_shared_accesses() { return emulator::accesses; }
EXPORTED long long emulator_bank_conflicts() { return emulator::conflicts; }
