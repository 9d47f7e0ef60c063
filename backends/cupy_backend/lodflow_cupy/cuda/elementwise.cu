// Elementwise ops. The op is a run-time argument: these kernels are memory-bound, so the branch
// costs nothing and one compilation serves all ops. Each enum member is named after its op.

enum Unary { NEGATIVE, ABS, SIGN, FLOOR, EXP, LOG, LOG1P, SQRT, SIN, COS, TANH, SIGMOID, ERF };
enum Binary { ADD, SUBTRACT, MULTIPLY, DIVIDE, FLOOR_DIVIDE, REMAINDER, POWER, MAXIMUM, MINIMUM };
enum Comparison { EQUAL, NOT_EQUAL, LESS, LESS_EQUAL, LOGICAL_AND, LOGICAL_OR };
enum Activation { RELU, RELU_BACKWARD, SOFTPLUS, GELU, GELU_BACKWARD, GELU_TANH, GELU_TANH_BACKWARD };
enum Family { UNARY, BINARY, ACTIVATION };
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
    EACH(i, count) out[i] = stored<T>(apply_unary(op, number(x[i])));
}

template <class T> __global__ void binary(
    T* out, Int count, Int op,
    const T* a, Int a_repeats, Int a_size, const T* b, Int b_repeats, Int b_size
) {
    EACH(i, count) {
        T x = broadcast_at(a, i, a_repeats, a_size), y = broadcast_at(b, i, b_repeats, b_size);
        out[i] = stored<T>(apply_binary(op, number(x), number(y)));
    }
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

// `g`, the output's gradient, matters only to the backward ops.
template <class T> DEVICE T apply_activation(Int op, T x, T g) {
    T positive = x <= 0 ? T(0) : x;
    if (op == RELU) return positive;
    if (op == RELU_BACKWARD) return x > 0 ? g : T(0);
    if (op == SOFTPLUS) return positive + log1p(exp(-fabs(x)));
    if (op == GELU || op == GELU_BACKWARD) {
        T below = T(0.5) * (1 + erf(x * T(0.70710678118654752)));
        return op == GELU ? x * below : g * (below + x * T(0.39894228040143268) * exp(T(-0.5) * x * x));
    }
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    constexpr double SLOPE = 1.5957691216057308, CUBIC = 0.044715 * SLOPE;
    T gate = sigmoid(x * (T(SLOPE) + T(CUBIC) * x * x)), steepness = gate * (1 - gate);
    if (op == GELU_TANH) return x * gate;
    return g * (steepness == 0 ? gate : gate + steepness * x * (T(SLOPE) + T(3 * CUBIC) * x * x));
}

template <class T> __global__ void activate(T* out, Int count, Int op, const T* x, const T* g) {
    EACH(i, count) out[i] = stored<T>(apply_activation(op, number(x[i]), number(g ? g[i] : T())));
}

// A tree of elementwise ops, each rounded as if it had run alone. `code` holds (address, repeats,
// size) for each operand, and then (family, op, first input, last input) for each term.
constexpr int MAX_OPERANDS = 8, MAX_TERMS = 32;

template <class T> __global__ void formula(T* out, Int count, Table code, Int operands, Int terms) {
    EACH(i, count) {
        Wide<T> values[MAX_OPERANDS + MAX_TERMS];
#pragma unroll
        for (int at = 0; at < MAX_OPERANDS; ++at) {
            const Int* operand = code.at + 3 * at;
            if (at < operands) values[at] = number(broadcast_at((const T*)operand[0], i, operand[1], operand[2]));
        }
        T result = T();
        for (int at = 0; at < terms; ++at) {
            const Int* term = code.at + 3 * operands + 4 * at;
            Wide<T> a = values[term[2]], b = values[term[3]];
            result = stored<T>(term[0] == BINARY ? apply_binary(term[1], a, b)
                             : term[0] == UNARY ? apply_unary(term[1], a) : apply_activation(term[1], b, a));
            values[operands + at] = number(result);
        }
        out[i] = result;
    }
}

// Finishes linear layers. `layers` holds (out, products, bias, count, width) for each.
template <class T> __global__ void add_bias(Table layers, Int layer_count, Int relu) {
    for (int at = 0; at < layer_count; ++at) {
        const Int* layer = layers.at + 5 * at;
        const T* bias = (const T*)layer[2];
        EACH(i, layer[3]) {
            Wide<T> value = ((const Wide<T>*)layer[1])[i];
            if (bias) value += number(bias[modulo(i, layer[4])]);
            ((T*)layer[0])[i] = stored<T>(relu && value <= 0 ? 0 : value);
        }
    }
}

// Turns each pair of elements of `x` [rows, heads * 2 * pairs]. `count` is the number of pairs.
// The angle is a product in the type of the frequencies.
template <class T> __global__ void rotary(
    T* out, Int count, const T* x, const Int* positions, const void* frequencies, Int are_double,
    Int heads, Int pairs, Int interleaved
) {
    EACH(i, count) {
        Int head = i, pair = next_digit(head, pairs), position = positions[quotient(head, heads)];
        Wide<T> angle;
        if (are_double) angle = rounded_product(double(position), ((const double*)frequencies)[pair]);
        else angle = rounded_product(float(position), ((const float*)frequencies)[pair]);
        Int first = interleaved ? 2 * i : i + head * pairs, second = first + (interleaved ? 1 : pairs);
        Wide<T> cosine = cos(angle), sine = sin(angle), a = number(x[first]), b = number(x[second]);
        out[first] = stored<T>(a * cosine - b * sine), out[second] = stored<T>(b * cosine + a * sine);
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
