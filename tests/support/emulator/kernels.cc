// Runs a kernel with one fiber for each CUDA thread, and checks every access that it makes.
//
// Faults: an address outside any allocation, a misaligned one, shared memory that nothing wrote or that a copy is
// still filling, two threads that access one shared word with no barrier between, a divergent barrier.
// Bank conflicts are counted.
#undef _FORTIFY_SOURCE  // which forbids a longjmp to another stack
#include "machine.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <vector>

namespace {

const unsigned WARP = 32, MAX_THREADS = 1024, STACK_BYTES = 1 << 16, MAX_SHARED_BYTES = 228 << 10;
const int NO_THREAD = -1, MULTIPLE_THREADS = -2;

enum ThreadState { RUNNING, AT_WARP, AT_BARRIER, DONE };
struct Access { const void *site; uint32_t offset, size; };
struct Copy { uint32_t target, size, group; char bytes[16]; };
struct Word { int writer = NO_THREAD, reader = NO_THREAD; unsigned write_epoch = 0, read_epoch = 0; bool is_filling = false; };

struct Thread {
  jmp_buf continuation;
  bool has_started, has_awaited;
  ThreadState state;
  unsigned committed, exchanges;
  std::deque<Copy> copies;
  std::vector<Access> accesses;  // to shared memory, since the last barrier
};

// Values exchanged between a warp's lanes. Double-buffered, since a lane can start the next before the others have read.
struct Exchange { uint32_t values[WARP]; float a[16][16], b[16][8]; };

Thread threads[MAX_THREADS];
alignas(64) char stacks[MAX_THREADS][STACK_BYTES];
alignas(128) char shared[MAX_SHARED_BYTES];
Word words[MAX_SHARED_BYTES / 4];
Exchange exchanges[2];
jmp_buf scheduler;
const Work *work;
unsigned block, shared_bytes, epoch;
__attribute__((tls_model("initial-exec"))) thread_local int current = NO_THREAD;
const char *fault;

void suspend(ThreadState state) {
  threads[current].state = state;
  if (!_setjmp(threads[current].continuation)) _longjmp(scheduler, 1);
}

void require(bool condition, const char *message) {
  if (condition) return;
  fault = message;
  threads[current].has_started = false;
  _longjmp(scheduler, 1);
}

void run_fiber() {
  for (;;) {
    work->call(work->launch.kernel, work->launch.arguments);
    require(threads[current].copies.empty(), "a thread ended with a copy in flight");
    suspend(DONE);
  }
}

void resume(int thread) {
  current = thread;
  if (!_setjmp(scheduler)) {
    if (threads[current].has_started) _longjmp(threads[current].continuation, 1);
    threads[current].has_started = true;
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack = {stacks[current], 0, STACK_BYTES};
    makecontext(&start, run_fiber, 0);
    setcontext(&start);
  }
  current = NO_THREAD;
}

void check_shared_access(uint32_t offset, unsigned size, bool is_write, const void *site) {
  require(offset + size <= shared_bytes, "an access beyond the block's shared memory");
  if (size < 4) return;
  threads[current].accesses.push_back({site, offset, size});
  for (Word *word = words + offset / 4; word < words + (offset + size) / 4; word++) {
    require(!word->is_filling, "an access to shared memory that a copy is still filling");
    require(word->write_epoch != epoch || word->writer == current, "a race with a write to shared memory");
    if (is_write) {
      require(word->read_epoch != epoch || word->reader == current, "a race with a read of shared memory");
      word->writer = current, word->write_epoch = epoch;
    } else {
      require(word->writer != NO_THREAD, "a read of shared memory that nothing wrote");
      word->reader = word->read_epoch == epoch && word->reader != current ? MULTIPLE_THREADS : current, word->read_epoch = epoch;
    }
  }
}

void check_access(const void *pointer, unsigned size, bool is_write, const void *site) {
  const char *address = (const char *)pointer;
  if (current == NO_THREAD) return;
  require((uintptr_t)address % size == 0, "a misaligned access");
  if (address >= stacks[current] && address < stacks[current] + STACK_BYTES) return;
  if (address >= shared && address < shared + MAX_SHARED_BYTES) return check_shared_access(address - shared, size, is_write, site);
  require(is_allocated(address, size), "an access outside any allocation");
  require(threads[current].has_awaited || !work->launch.starts_early, "an access before griddepcontrol.wait");
}

// One instruction's accesses are served in transactions of 128 bytes, with one word per bank.
void count_bank_conflicts(const Thread *warp) {
  for (size_t index = 0; index < warp->accesses.size(); index++) {
    const Access &first = warp->accesses[index];
    for (unsigned start = 0, lanes = 128 / first.size; start < WARP; start += lanes) {
      uint32_t served[32] = {};
      for (const Thread *lane = warp + start; lane < warp + start + lanes; lane++) {
        if (index >= lane->accesses.size() || lane->accesses[index].site != first.site) continue;
        uint32_t word = lane->accesses[index].offset / 4, &bank = served[word % 32];
        counters.bank_conflicts += bank && bank != word + 1;
        bank = word + 1;
      }
      counters.shared_accesses++;
    }
  }
}

ThreadState run_warp(unsigned first) {
  for (;;) {
    for (unsigned lane = 0; lane < WARP && !fault; lane++) resume(first + lane);
    for (unsigned lane = 0; lane < WARP && !fault; lane++)
      if (threads[first + lane].state != threads[first].state) fault = "a warp diverged at a barrier or a shuffle";
    if (fault || threads[first].state != AT_WARP) break;
  }
  count_bank_conflicts(threads + first);
  for (unsigned lane = 0; lane < WARP; lane++) threads[first + lane].accesses.clear();
  return threads[first].state;
}

void run_block() {
  shared_bytes = work->launch.shared_bytes;
  std::fill_n(words, shared_bytes / 4, Word());
  memset(shared, 0xff, shared_bytes);
  for (Thread *thread = threads; thread < threads + work->launch.threads; thread++)
    thread->has_awaited = thread->committed = thread->exchanges = 0, thread->copies.clear();
  for (ThreadState state = RUNNING; state != DONE && !fault;) {
    epoch++;
    state = run_warp(0);
    for (unsigned first = WARP; first < work->launch.threads && !fault; first += WARP)
      if (run_warp(first) != state && !fault) fault = "a barrier that not every warp reached";
  }
}

float from_tf32(uint32_t bits) { return __builtin_bit_cast(float, bits & ~0x1fffu); }
float from_half(uint32_t bits, int upper) { return __builtin_bit_cast(_Float16, uint16_t(bits >> 16 * upper)); }

}  // namespace

const char *run_kernel(const Work &kernel_work) {
  work = &kernel_work, fault = nullptr;
  // From the last block down, since a GPU guarantees no block order.
  for (block = work->launch.blocks; block-- && !fault;) run_block();
  if (fault)
    for (Thread &thread : threads) thread.has_started = false, thread.accesses.clear();
  return fault;
}

extern "C" {

unsigned gpu_block() { return block; }
unsigned gpu_thread() { return current; }
void gpu_barrier() { suspend(AT_BARRIER); }
void gpu_await_last_kernel() { threads[current].has_awaited = true; }

char *gpu_shared(size_t static_bytes) {
  if (static_bytes > shared_bytes) std::fill_n(words, (shared_bytes = static_bytes) / 4, Word());
  return shared;
}

// The bytes are written only when the issuing thread waits for them.
void gpu_copy_async(uint32_t target, const void *source, unsigned size, unsigned read, const void *site) {
  require(target % size == 0 && (uintptr_t)source % size == 0, "a misaligned copy");
  if (read) check_access(source, read, false, site);
  check_shared_access(target, size, true, site);
  Copy copy = {target, size, threads[current].committed, {}};
  memcpy(copy.bytes, source, read);
  threads[current].copies.push_back(copy);
  for (unsigned word = target / 4; word < (target + size) / 4; word++) words[word].is_filling = true;
}

void gpu_commit_copies() { threads[current].committed++; }

void gpu_await_copies(unsigned groups_left) {
  Thread &thread = threads[current];
  for (; thread.copies.size() && thread.copies[0].group + groups_left < thread.committed; thread.copies.pop_front()) {
    const Copy &copy = thread.copies[0];
    memcpy(shared + copy.target, copy.bytes, copy.size);
    for (unsigned word = copy.target / 4; word < (copy.target + copy.size) / 4; word++)
      words[word].is_filling = false, words[word].write_epoch = epoch;
  }
}

uint32_t gpu_butterfly(uint32_t value, unsigned distance) {
  Exchange &exchange = exchanges[threads[current].exchanges++ % 2];
  exchange.values[current % WARP] = value;
  suspend(AT_WARP);
  return exchange.values[current % WARP ^ distance];
}

// The layouts are the PTX ISA's, under "Matrix Fragments for mma.m16n8k8" and "for mma.m16n8k16".
void gpu_mma(bool is_half, float *accumulators, const uint32_t *a, const uint32_t *b) {
  Exchange &exchange = exchanges[threads[current].exchanges++ % 2];
  unsigned group = current % WARP / 4, member = current % 4;
  if (is_half) {
    for (int i = 0; i < 8; i++)
      exchange.a[group + (i & 2 ? 8 : 0)][member * 2 + (i & 1) + (i < 4 ? 0 : 8)] = from_half(a[i / 2], i & 1);
    for (int i = 0; i < 4; i++) exchange.b[member * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = from_half(b[i / 2], i & 1);
  } else {
    for (int i = 0; i < 4; i++) exchange.a[group + (i & 1 ? 8 : 0)][member + (i < 2 ? 0 : 4)] = from_tf32(a[i]);
    for (int i = 0; i < 2; i++) exchange.b[member + 4 * i][group] = from_tf32(b[i]);
  }
  suspend(AT_WARP);
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < (is_half ? 16 : 8); k++)
      accumulators[i] += exchange.a[group + (i < 2 ? 0 : 8)][k] * exchange.b[k][member * 2 + (i & 1)];
}

#define HOOKS(size)                                                                                 \
  void __tsan_read##size(void *address) { check_access(address, size, false, __builtin_return_address(0)); } \
  void __tsan_write##size(void *address) { check_access(address, size, true, __builtin_return_address(0)); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void *, size_t) { if (current != NO_THREAD) require(false, "an access whose size is not 1, 2, 4, 8 or 16 bytes"); }
void __tsan_write_range(void *address, size_t size) { __tsan_read_range(address, size); }
void __tsan_init() {}

}
