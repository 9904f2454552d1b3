// Runs a launch on one thread. Each work-item of a group is a fiber, which runs until it meets a barrier.
// `makecontext` starts the fibers once. They switch by `_longjmp`, which makes no system call.
#undef _FORTIFY_SOURCE  // It refuses a jump to another stack.
#include <setjmp.h>
#include <ucontext.h>

struct Place { unsigned group, item; void (*barrier)(); };
using Entry = void (*)(Place *, void **);

// The odd part spreads the stacks over the sets of the cache.
constexpr unsigned MOST_ITEMS = 1024, STACK_BYTES = (1 << 18) + 832;
enum { WAITING = 1, DONE };

static char stacks[MOST_ITEMS][STACK_BYTES];
static jmp_buf scheduler, fibers[MOST_ITEMS];
static unsigned started;
static int outcome;
static Entry entry;
static void **parameters;
static Place place;

static void leave(int why) {
  outcome = why;
  if (!_setjmp(fibers[place.item])) _longjmp(scheduler, 1);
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

// Returns whether all the items of each group met the same number of barriers.
extern "C" bool run(Entry kernel, void **given, unsigned groups, unsigned size, bool has_barriers) {
  entry = kernel, parameters = given, place.barrier = [] { leave(WAITING); };
  while (has_barriers && started < size) start(started++);
  for (place.group = 0; place.group < groups; place.group++) {
    for (unsigned waiting = size; waiting;) {
      waiting = 0;
      for (unsigned turn = 0; turn < size; turn++) {
        place.item = place.group % 2 ? size - 1 - turn : turn;  // No order of items is promised.
        if (has_barriers) waiting += resume(place.item) == WAITING;
        else kernel(&place, given);
      }
      if (waiting && waiting < size) return started = 0, false;
    }
  }
  return true;
}
