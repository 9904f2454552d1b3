// Runs a launch on one thread. Each work-item of a group is a fiber, which runs until it meets a barrier.
// A shuffle waits only for its warp, so a warp runs on to the barrier before the next one starts.
// `makecontext` starts the fibers once. They switch by `_longjmp`, which makes no system call.
#undef _FORTIFY_SOURCE  // It refuses a jump to another stack.
#include <setjmp.h>
#include <ucontext.h>

struct Place { unsigned group, item; void (*barrier)(); int (*shuffle)(int, unsigned); };
using Entry = void (*)(Place *, void **);

// The odd part spreads the stacks over the sets of the cache.
constexpr unsigned MOST_ITEMS = 1024, STACK_BYTES = (1 << 18) + 832;
enum { WAITING = 1, SHUFFLING, DONE };

static char stacks[MOST_ITEMS][STACK_BYTES];
static jmp_buf scheduler, fibers[MOST_ITEMS];
static unsigned started, warp, rounds;
static int offered[2][MOST_ITEMS];  // An item may offer its next value before another has read its last.
static int outcome;
static Entry entry;
static void **parameters;
static Place place;

static void leave(int why) {
  outcome = why;
  if (!_setjmp(fibers[place.item])) _longjmp(scheduler, 1);
}

// Gives the value of that lane of the item's warp. A larger number wraps round.
static int shuffle(int value, unsigned lane) {
  int *values = offered[rounds % 2];
  values[place.item] = value;
  leave(SHUFFLING);
  return values[place.item - place.item % warp + lane % warp];
}

static void fiber() {
  for (;;) {
    leave(DONE);
    entry(&place, parameters);
  }
}

__attribute__((noinline)) static void start(unsigned item) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[item];
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber, 0);
  place.item = item;
  if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) static int resume(unsigned item) {
  place.item = item;
  if (!_setjmp(scheduler)) _longjmp(fibers[item], 1);
  return outcome;
}

// No order of items is promised, so every second group goes backwards.
static unsigned in_turn(unsigned turn, unsigned size) { return place.group % 2 ? size - 1 - turn : turn; }

// Gives how many of the warp's items wait at a barrier, or -1 if only some of them met a shuffle.
static int run_warp(unsigned first, unsigned size) {
  for (;; rounds++) {
    unsigned counts[DONE + 1] = {};
    for (unsigned turn = 0; turn < size; turn++) counts[resume(first + in_turn(turn, size))]++;
    if (!counts[SHUFFLING]) return counts[WAITING];
    if (counts[SHUFFLING] < warp) return -1;
  }
}

// Returns whether all the items of each group met the same barriers, and those of each warp the same shuffles.
extern "C" bool run(Entry kernel, void **given, unsigned groups, unsigned size, unsigned lanes, bool waits) {
  entry = kernel, parameters = given, warp = lanes;
  place.barrier = [] { leave(WAITING); }, place.shuffle = shuffle;
  while (waits && started < size) start(started++);
  for (place.group = 0; place.group < groups; place.group++) {
    for (unsigned turn = 0; !waits && turn < size; turn++) {
      place.item = in_turn(turn, size);
      kernel(&place, given);
    }
    for (unsigned waiting = waits; waiting;) {
      waiting = 0;
      for (unsigned turn = 0, warps = (size + warp - 1) / warp; turn < warps; turn++) {
        unsigned first = in_turn(turn, warps) * warp;
        int count = run_warp(first, size - first < warp ? size - first : warp);
        if (count < 0) return started = 0, false;
        waiting += count;
      }
      if (waiting && waiting < size) return started = 0, false;
    }
  }
  return true;
}
