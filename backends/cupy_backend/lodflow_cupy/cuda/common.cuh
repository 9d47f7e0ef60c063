// Prepended to every kernel file. No file includes a header, so NVRTC alone can compile them.
// Arrays are C-contiguous, and a kernel's scalar arguments are Int, double or Table.

typedef long long Int;
typedef unsigned long long Bits;
struct Half { unsigned short bits; };
struct BrainHalf { unsigned short bits; };  // bfloat16: the upper half of a float

#define DEVICE __device__ __forceinline__
#define EACH(i, count) \
    for (Int i = (Int)blockIdx.x * blockDim.x + threadIdx.x; i < (count); \
         i += (Int)gridDim.x * blockDim.x)
#define BY_THREAD(i, count) for (Int i = threadIdx.x; i < (count); i += blockDim.x)

constexpr int THREADS = 256;  // of a block, unless the kernel's file says otherwise
constexpr unsigned WARP = 0xffffffffu;

// Sizes and addresses that travel with the launch, which saves an upload. All of a kernel's
// arguments together may take 4 KB.
constexpr int TABLE_WORDS = 448;
struct Table { Int at[TABLE_WORDS]; };

#ifdef __CUDACC_RTC__
extern __shared__ __align__(16) unsigned char shared_memory[];
DEVICE void spin_pause() {}
DEVICE float half_to_float(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
DEVICE unsigned short float_to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
DEVICE unsigned short double_to_half(double value) {
    unsigned short bits;
    asm("cvt.rn.f16.f64 %0, %1;" : "=h"(bits) : "d"(value));
    return bits;
}
#endif

// Narrow floats are computed in float: `number` reads an element, and `stored` rounds to one.
template <class T> DEVICE T number(T x) { return x; }
DEVICE float number(Half x) { return half_to_float(x.bits); }
DEVICE float number(BrainHalf x) { return __int_as_float(int(unsigned(x.bits) << 16)); }

// Rounds to the nearest, and a tie to even.
DEVICE unsigned short float_to_bfloat16(float x) {
    unsigned bits = __float_as_int(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class T> struct Widened { typedef T Type; };
template <> struct Widened<Half> { typedef float Type; };
template <> struct Widened<BrainHalf> { typedef float Type; };
template <class T> using Wide = typename Widened<T>::Type;

template <class T> DEVICE T stored(Wide<T> x) { return x; }
template <> DEVICE Half stored<Half>(float x) { return {float_to_half(x)}; }
template <> DEVICE BrainHalf stored<BrainHalf>(float x) { return {float_to_bfloat16(x)}; }

template <class T> constexpr bool is_float = T(0.5) != T(0) && T(0.5) != T(1);
template <class T> constexpr bool is_signed = T(-1) < T(0);

template <class T> DEVICE T infinity() { return T(__int_as_float(0x7f800000)); }
template <class T> DEVICE bool is_finite(T x) { return fabs(x) < infinity<T>(); }
template <class T> DEVICE T sigmoid(T x) { return 1 / (1 + exp(-x)); }

// A product that is rounded by itself. The compiler fuses any other with the addition that follows,
// so that a * b - c is not 0 where c is the same product, computed elsewhere.
DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

// Both give NaN if either value is NaN.
template <class T> DEVICE T larger(T a, T b) { return a >= b || a != a ? a : b; }
template <class T> DEVICE T smaller(T a, T b) { return a <= b || a != a ? a : b; }

// What to subtract before exp, given the maximum.
template <class T> DEVICE T max_or_zero(T top) { return is_finite(top) ? top : T(0); }

// Binary search: the last index that holds `value` or less, among `count` ascending values that lie
// `pitch` apart.
DEVICE Int last_not_above(const Int* values, Int count, Int pitch, Int value) {
    Int low = 0, high = count;
    while (high - low > 1) {
        Int middle = (low + high) / 2;
        if (values[middle * pitch] <= value) low = middle; else high = middle;
    }
    return low;
}

// Division is several times quicker in 32 bits.
DEVICE Int quotient(Int a, Int b) { return (a | b) >> 32 ? a / b : (unsigned)a / (unsigned)b; }
DEVICE Int modulo(Int a, Int b) { return a - quotient(a, b) * b; }

// Returns index % size, and divides `index` by `size`.
DEVICE Int next_digit(Int& index, Int size) {
    Int digit = modulo(index, size);
    index = quotient(index, size);
    return digit;
}

// The counter-based generator of the `uniform` primitive.
struct Random {
    static constexpr Bits GOLDEN = 0x9E3779B97F4A7C15ull;
    Bits stream;

    static DEVICE Bits mix(Bits bits) {
        bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ull;
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBull;
        return bits ^ (bits >> 31);
    }
    DEVICE Random(const Int* key) : stream(key ? mix(mix(key[0] + GOLDEN) + key[1]) : 0) {}
    DEVICE float at(Int index) const {
        return float(unsigned(mix(stream + GOLDEN * (index + 1)) >> 40)) * (1.0f / (1 << 24));
    }
    DEVICE bool keeps(Int index, double rate) const { return at(index) >= float(rate); }
};

DEVICE double keep_scale(double rate) { return rate < 1 ? 1 / (1 - rate) : 0; }

// Kahan summation, which stays accurate however many terms one thread adds.
template <class T> struct KahanSum {
    T value, excess = 0;

    DEVICE KahanSum(T start = 0) : value(start) {}
    DEVICE T operator+=(T term) {
        if constexpr (is_float<T>) {
            term -= excess;
            T following = value + term;
            excess = is_finite(following) ? (following - value) - term : T(0);
            return value = following;
        } else {
            return value += term;
        }
    }
};

enum Reduction { SUM, MAX, MIN };

template <class T> DEVICE T combine(Int op, T a, T b) {
    return op == SUM ? T(a + b) : op == MAX ? larger(a, b) : smaller(a, b);
}

template <class T> DEVICE T neutral(Int op) {
    if (op == SUM) return T(0);
    if constexpr (is_float<T>) {
        return op == MAX ? -infinity<T>() : infinity<T>();
    } else {
        T highest = T(~0ull >> (64 - 8 * sizeof(T) + is_signed<T>));
        return op == MAX ? T(~highest) : highest;
    }
}

// Reduces over each group of `team` adjacent lanes. Every lane of the group gets the result.
template <class T> DEVICE T warp_reduce(Int op, T value, int team = 32) {
    for (int gap = team / 2; gap; gap /= 2)
        value = combine(op, value, __shfl_xor_sync(WARP, value, gap));
    return value;
}

// How a reduction is tiled. An array [rows, inner] is cut into spans of rows, and a team of threads
// reduces each column of each span: output = span * inner + column. If `offsets` is given, the
// spans are a LoD's sequences. Otherwise each run of `length` rows is cut into `pieces` spans.
#define TILING_PARAMETERS const Int* offsets, Int outputs, Int length, Int pieces, Int inner, Int team
#define TILING_ARGUMENTS offsets, outputs, length, pieces, inner, team
#define ALONG(i, tiling) for (Int i = (tiling).start; i < (tiling).end; i += (tiling).step)

struct Tiling {
    // `first` is the column's first element, and `start` is this thread's first element.
    Int output, first, start, end, step;
    // `gap` is the distance between the thread indices of adjacent team members.
    int team, member, gap;
    bool leads;                           // whether this thread writes the output

    // The blocks before `first_block` do other work.
    DEVICE Tiling(TILING_PARAMETERS, Int first_block = 0) : team(team) {
        int teams = THREADS / this->team;
        // Neighbouring threads read neighbouring elements.
        gap = inner == 1 ? 1 : teams;
        member = inner == 1 ? threadIdx.x % this->team : threadIdx.x / teams;
        output = (blockIdx.x - first_block) * teams
               + (inner == 1 ? threadIdx.x / this->team : threadIdx.x % teams);
        Int span = quotient(output, inner), top = 0, bottom = 0;
        if (output < outputs && offsets) {
            top = offsets[span], bottom = offsets[span + 1];
        } else if (output < outputs) {
            Int whole = quotient(span, pieces), rows = quotient(length + pieces - 1, pieces);
            top = whole * length + (span - whole * pieces) * rows;
            bottom = smaller(top + rows, (whole + 1) * length);
        }
        first = top * inner + output - span * inner;
        start = first + member * inner, end = bottom * inner, step = team * inner;
        leads = output < outputs && member == 0;
    }

    // Combines the team's values in a fixed order. Every thread of the block must call it.
    template <class T> DEVICE T reduce_team(Int op, T value) const {
        if (team == 1 || (gap == 1 && team <= 32)) return warp_reduce(op, value, team);
        __shared__ T cells[THREADS];
        __syncthreads();
        cells[threadIdx.x] = value;
        __syncthreads();
        for (int half = team / 2; half; half /= 2) {
            if (member < half)
                cells[threadIdx.x] =
                    combine(op, cells[threadIdx.x], cells[threadIdx.x + half * gap]);
            __syncthreads();
        }
        return cells[threadIdx.x - member * gap];
    }

    template <class T> DEVICE T reduce_column(Int op, const T* x) const {
        if (op == SUM) {
            KahanSum<T> total;
#pragma unroll 4
            ALONG(i, *this) total += x[i];
            return reduce_team(SUM, total.value);
        }
        T value = neutral<T>(op);
#pragma unroll 4
        ALONG(i, *this) value = combine(op, value, x[i]);
        return reduce_team(op, value);
    }
};
