// Elementwise ops. The op is a run-time argument: these kernels are memory-bound, so the branch
// costs nothing and one compilation serves all ops. Each enum member is named after its op.

enum Unary { NEGATIVE, ABS, SIGN, FLOOR, EXP, LOG, LOG1P, SQRT, SIN, COS, TANH, SIGMOID, ERF };
enum Binary { ADD, SUBTRACT, MULTIPLY, DIVIDE, FLOOR_DIVIDE, REMAINDER, POWER, MAXIMUM, MINIMUM };
enum Comparison { EQUAL, NOT_EQUAL, LESS, LESS_EQUAL, LOGICAL_AND, LOGICAL_OR };
enum Activation { RELU, RELU_BACKWARD, GELU, GELU_BACKWARD, SOFTPLUS };
enum Type {
    BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, FLOAT16, FLOAT32, FLOAT64,
    BFLOAT16
};

// Reads a broadcast operand: each of its `size` elements repeats `repeats` times, cyclically.
template <class T> DEVICE T broadcast_at(const T* x, Int i, Int repeats, Int size) {
    if (size == 1) return x[0];
    if (repeats != 1) i = quotient(i, repeats);
    return x[i < size ? i : modulo(i, size)];
}

template <class T> DEVICE T negated(T x) {
    if constexpr (is_float<T>) return -x; else return T(0 - Bits(x));
}

template <class T> DEVICE T apply_unary(Int op, T x) {
    if (op == NEGATIVE) return negated(x);
    if (op == SIGN) return x != x ? x : T((x > T(0)) - (x < T(0)));
    if constexpr (is_float<T>) {
        switch (op) {
            case FLOOR: return floor(x);
            case EXP: return exp(x);
            case LOG: return log(x);
            case LOG1P: return log1p(x);
            case SQRT: return sqrt(x);
            case SIN: return sin(x);
            case COS: return cos(x);
            case TANH: return tanh(x);
            case SIGMOID: return sigmoid(x);
            case ERF: return erf(x);
            default: return fabs(x);
        }
    } else {
        return x < T(0) ? negated(x) : x;
    }
}

// Python's // and %.
template <class T> DEVICE T divided(bool wants_rest, T a, T b) {
    if constexpr (is_float<T>) {
        T rest = fmod(a, b);
        if (b == 0) return wants_rest ? rest : a / b;
        T whole = (a - rest) / b;
        if (rest == 0) rest = copysign(T(0), b);
        else if ((b < 0) != (rest < 0)) rest += b, whole -= 1;
        if (wants_rest) return rest;
        return whole == 0 ? copysign(T(0), a / b) : floor(whole) + (whole - floor(whole) > T(0.5));
    } else {
        if (b == 0) return 0;
        if (is_signed<T> && b == T(-1)) return wants_rest ? 0 : negated(a);
        T whole = a / b, rest = a % b;
        bool borrows = rest != 0 && (rest < T(0)) != (b < T(0));
        return wants_rest ? rest + (borrows ? b : 0) : whole - borrows;
    }
}

template <class T> DEVICE T apply_binary(Int op, T a, T b) {
    switch (op) {
        case ADD: return a + b;
        case SUBTRACT: return a - b;
        case MULTIPLY: return a * b;
        case MAXIMUM: return larger(a, b);
        case MINIMUM: return smaller(a, b);
    }
    if constexpr (is_float<T>) {
        if (op == DIVIDE) return a / b;
        if (op == POWER) return pow(a, b);
    }
    return divided(op == REMAINDER, a, b);
}

template <class T> __global__ void unary(T* out, Int count, Int op, const T* x) {
    EACH(i, count) out[i] = apply_unary(op, x[i]);
}

template <class T> __global__ void binary(
    T* out, Int count, Int op,
    const T* a, Int a_repeats, Int a_size, const T* b, Int b_repeats, Int b_size
) {
    EACH(i, count)
        out[i] = apply_binary(op, broadcast_at(a, i, a_repeats, a_size), broadcast_at(b, i, b_repeats, b_size));
}

template <class T> __global__ void compare(
    bool* out, Int count, Int op,
    const T* a, Int a_repeats, Int a_size, const T* b, Int b_repeats, Int b_size
) {
    EACH(i, count) {
        T x = broadcast_at(a, i, a_repeats, a_size), y = broadcast_at(b, i, b_repeats, b_size);
        out[i] = op == EQUAL ? x == y : op == NOT_EQUAL ? x != y
               : op == LESS ? x < y : op == LESS_EQUAL ? x <= y
               : op == LOGICAL_AND ? x && y : x || y;
    }
}

template <class T> __global__ void where(
    T* out, Int count, const bool* condition, Int repeats, Int size,
    const T* a, Int a_repeats, Int a_size, const T* b, Int b_repeats, Int b_size
) {
    EACH(i, count)
        out[i] = broadcast_at(condition, i, repeats, size) ? broadcast_at(a, i, a_repeats, a_size)
                                                        : broadcast_at(b, i, b_repeats, b_size);
}

template <class T> DEVICE T number(T x) { return x; }
DEVICE float number(Half x) { return half_to_float(x.bits); }
DEVICE float number(BrainHalf x) { return __int_as_float(int(unsigned(x.bits) << 16)); }

// Rounds to the nearest, and a tie to even.
DEVICE unsigned short float_to_bfloat16(float x) {
    unsigned bits = __float_as_int(x);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// A float stays within the limits of `To`, and NaN gives 0. An integer wraps around.
template <class To, class T> DEVICE To whole(T x) {
    if constexpr (is_float<T>) {
        To lowest = neutral<To>(MAX), highest = neutral<To>(MIN);
        return x != x ? To(0) : x <= T(lowest) ? lowest : x >= T(highest) ? highest : To(x);
    } else {
        return To(x);
    }
}

template <class T> __global__ void cast(void* out, Int count, Int type, const T* x) {
    EACH(i, count) {
        auto value = number(x[i]);
        switch (type) {
            case BOOL: ((bool*)out)[i] = value != 0; break;
            case INT8: ((signed char*)out)[i] = whole<signed char>(value); break;
            case INT16: ((short*)out)[i] = whole<short>(value); break;
            case INT32: ((int*)out)[i] = whole<int>(value); break;
            case INT64: ((Int*)out)[i] = whole<Int>(value); break;
            case UINT8: ((unsigned char*)out)[i] = whole<unsigned char>(value); break;
            case UINT16: ((unsigned short*)out)[i] = whole<unsigned short>(value); break;
            case UINT32: ((unsigned*)out)[i] = whole<unsigned>(value); break;
            case UINT64: ((Bits*)out)[i] = whole<Bits>(value); break;
            case FLOAT16: ((unsigned short*)out)[i] = double_to_half(double(value)); break;
            case BFLOAT16: ((unsigned short*)out)[i] = float_to_bfloat16(float(value)); break;
            case FLOAT32: ((float*)out)[i] = float(value); break;
            default: ((double*)out)[i] = double(value);
        }
    }
}

// `g`, the output's gradient, is given only for the backward ops.
template <class T> __global__ void activate(T* out, Int count, Int op, const T* x, const T* g) {
    EACH(i, count) {
        T value = x[i], positive = value <= 0 ? T(0) : value;
        if (op == RELU) out[i] = positive;
        else if (op == RELU_BACKWARD) out[i] = value > 0 ? g[i] : T(0);
        else if (op == SOFTPLUS) out[i] = positive + log1p(exp(-fabs(value)));
        else {
            T below = T(0.5) * (1 + erf(value * T(0.70710678118654752)));
            out[i] = op == GELU ? value * below
                   : g[i] * (below + value * T(0.39894228040143268) * exp(T(-0.5) * value * value));
        }
    }
}

template <class T> __global__ void add_bias(T* x, Int count, const T* bias, Int width, Int relu) {
    EACH(i, count) {
        T value = bias ? x[i] + bias[modulo(i, width)] : x[i];
        x[i] = relu && value <= 0 ? T(0) : value;
    }
}

template <class T> __global__ void iota(T* out, Int count) {
    EACH(i, count) out[i] = i;
}

template <class T> __global__ void uniform(T* out, Int count, const Int* key) {
    Random random(key);
    EACH(i, count) out[i] = random.at(i);
}

template <class T> __global__ void dropout(
    T* out, Int count, const T* x, const Int* key, double rate
) {
    Random random(key);
    T scale = keep_scale(rate);
    EACH(i, count) out[i] = random.keeps(i, rate) ? x[i] * scale : T(0);
}
