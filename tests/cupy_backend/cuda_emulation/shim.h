// Runs CUDA source on the CPU. Each CUDA thread is a fiber, which runs until it has to wait.
//
// A warp runs as far ahead of the others as it can, and launches alternate between ascending and
// descending order, so that a missing barrier gives a wrong answer. Blocks run one after another,
// except in a cooperative launch.

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <type_traits>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)

namespace emulation {

enum Status { DONE, STUCK, SHARED_OVERRUN };
constexpr size_t STACK = 1 << 16, GUARD = 256;

#if defined(__x86_64__) && defined(__ELF__)
// swapcontext would make a system call at every switch.
struct Context { void* top; };
extern "C" void switch_stacks(Context* from, Context* to);
asm(".text\n.hidden switch_stacks\n.globl switch_stacks\nswitch_stacks:\n"
    "push %rbp\npush %rbx\npush %r12\npush %r13\npush %r14\npush %r15\n"
    "mov %rsp, (%rdi)\nmov (%rsi), %rsp\n"
    "pop %r15\npop %r14\npop %r13\npop %r12\npop %rbx\npop %rbp\nret\n");
static void prepare(Context& context, char* stack, void (*entry)()) {
    void** top = (void**)(stack + STACK) - 2;
    *top = (void*)entry;
    context.top = top - 6;
}
#else
typedef ucontext_t Context;
static void switch_stacks(Context* from, Context* to) { swapcontext(from, to); }
static void prepare(Context& context, char* stack, void (*entry)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack, context.uc_stack.ss_size = STACK;
    makecontext(&context, entry, 0);
}
#endif

struct Index { unsigned x; };
struct Barrier { unsigned arrived = 0, round = 0; };
struct Warp { Barrier barrier; uint64_t posted[2][32]; };
struct Block {
    Index index;
    Barrier barrier;
    std::vector<Warp> warps;
    std::vector<unsigned char> shared;
};
struct Thread {
    Index index;
    Block* block;
    Context context;
    bool is_done;
};

static Index grid, width;
static Thread* current;
static Context scheduler;
static uint64_t progress;
static void (*thunk)(const uint64_t*);
static const uint64_t* arguments;

static void pause() { switch_stacks(&current->context, &scheduler); }
static Warp& warp() { return current->block->warps[current->index.x / 32]; }

// A thread that has returned never arrives, so a barrier that only some reach gets stuck.
static void meet(Barrier& barrier, unsigned count) {
    unsigned round = barrier.round;
    ++progress;
    if (++barrier.arrived == count) barrier.arrived = 0, ++barrier.round;
    while (barrier.round == round) pause();
}

static void run_thread() {
    thunk(arguments);
    current->is_done = true, ++progress;
    pause();
}

static Status run_blocks(unsigned first, unsigned count, size_t shared_bytes, bool descending) {
    static std::vector<char*> stacks;
    size_t total = size_t(count) * width.x, left = total;
    while (stacks.size() < total) stacks.push_back((char*)aligned_alloc(64, STACK));
    std::vector<Block> blocks(count);
    std::vector<Thread> threads(total);
    for (unsigned at = 0; at < count; ++at) {
        blocks[at].index.x = first + at;
        blocks[at].warps.resize(width.x / 32);
        blocks[at].shared.assign(shared_bytes + GUARD, 0xff);
    }
    for (size_t at = 0; at < total; ++at) {
        threads[at].index.x = at % width.x, threads[at].block = &blocks[at / width.x];
        prepare(threads[at].context, stacks[at], run_thread);
    }
    auto in_order = [&](size_t at, size_t size) { return descending ? size - 1 - at : at; };
    auto run_ahead = [](auto step) {
        for (uint64_t before = progress - 1; before != progress;) before = progress, step();
    };
    run_ahead([&] {
        for (unsigned block = 0; block < count; ++block) run_ahead([&] {
            for (unsigned turn = 0; turn < width.x / 32; ++turn) run_ahead([&] {
                Thread* lanes =
                    &threads[in_order(block, count) * width.x + 32 * in_order(turn, width.x / 32)];
                for (unsigned lane = 0; lane < 32; ++lane) {
                    current = lanes + in_order(lane, 32);
                    if (current->is_done) continue;
                    switch_stacks(&scheduler, &current->context);
                    left -= current->is_done;
                }
            });
        });
    });
    for (Block& block : blocks)
        for (size_t at = shared_bytes; at < block.shared.size(); ++at)
            if (block.shared[at] != 0xff) return SHARED_OVERRUN;
    return left ? STUCK : DONE;
}

template <class T> T unpacked(uint64_t slot) {
    static_assert(sizeof(T) == 8 || std::is_class_v<T>, "a kernel takes pointers, Int, double and Table");
    T value;
    memcpy(&value, std::is_class_v<T> ? (const void*)slot : &slot, sizeof value);
    return value;
}

template <class... A, size_t... I>
void call(void (*kernel)(A...), const uint64_t* slots, std::index_sequence<I...>) {
    kernel(unpacked<A>(slots[I])...);
}

template <class... A> void call(void (*kernel)(A...), const uint64_t* slots) {
    call(kernel, slots, std::index_sequence_for<A...>());
}

// A letter for each parameter: pointer, const pointer, integer, double or table.
template <class T> constexpr char letter = std::is_class_v<T> ? 't' : std::is_integral_v<T> ? 'i' : 'd';
template <class T> constexpr char letter<T*> = 'p';
template <class T> constexpr char letter<const T*> = 'c';
template <class... A> const char* letters(void (*)(A...)) {
    static const char text[] = {letter<A>..., 0};
    return text;
}

}  // namespace emulation

extern "C" int launch(void (*thunk)(const uint64_t*), const uint64_t* arguments, unsigned blocks,
                      unsigned threads, size_t shared_bytes, bool cooperative, bool descending) {
    using namespace emulation;
    emulation::thunk = thunk, emulation::arguments = arguments;
    grid.x = blocks, width.x = threads;
    if (cooperative) return run_blocks(0, blocks, shared_bytes, descending);
    for (unsigned at = 0; at < blocks; ++at)
        if (Status status = run_blocks(descending ? blocks - 1 - at : at, 1, shared_bytes, descending))
            return status;
    return DONE;
}

#define EXPORT(symbol, ...) \
    extern "C" void symbol(const uint64_t* slots) { emulation::call(__VA_ARGS__, slots); } \
    extern "C" const char* symbol##_letters() { return emulation::letters(__VA_ARGS__); }

#define threadIdx (emulation::current->index)
#define blockIdx (emulation::current->block->index)
#define blockDim (emulation::width)
#define gridDim (emulation::grid)
#define shared_memory (emulation::current->block->shared.data())

inline void __syncthreads() { emulation::meet(emulation::current->block->barrier, blockDim.x); }
inline void __syncwarp() { emulation::meet(emulation::warp().barrier, 32); }
inline void __threadfence() {}
inline float __fmul_rn(float a, float b) { volatile float product = a * b; return product; }
inline double __dmul_rn(double a, double b) { volatile double product = a * b; return product; }
inline void spin_pause() { emulation::pause(); }

template <class T> T __shfl_xor_sync(unsigned, T value, int gap) {
    uint64_t* posted = emulation::warp().posted[emulation::warp().barrier.round % 2];
    unsigned lane = threadIdx.x % 32;
    memcpy(posted + lane, &value, sizeof value);
    __syncwarp();
    memcpy(&value, posted + (lane ^ gap), sizeof value);
    return value;
}

inline unsigned atomicAdd(unsigned* cell, unsigned value) {
    ++emulation::progress;
    return (*cell += value) - value;
}

template <class To, class From> To same_bits(From value) {
    To result;
    memcpy(&result, &value, sizeof result);
    return result;
}

#ifdef __aarch64__
typedef __fp16 HostHalf;
#else
typedef _Float16 HostHalf;
#endif
inline float __int_as_float(int bits) { return same_bits<float>(bits); }
inline int __float_as_int(float value) { return same_bits<int>(value); }
inline float half_to_float(unsigned short bits) { return same_bits<HostHalf>(bits); }
inline unsigned short float_to_half(float value) { return same_bits<unsigned short>(HostHalf(value)); }
inline unsigned short double_to_half(double value) { return same_bits<unsigned short>(HostHalf(value)); }
