// GRU and LSTM over packed sequences, forward and backward.
//
// Sequences are ranked longest first, so those that are active at a step are the first ranks.
// `before`, `saved` and `d_products` are time-major, a row for each (step, rank). The arrays that
// the user sees are in their own order.
//
// A kernel has two modes. Given its `products`, the step's state times the weight, it does one step's
// elementwise work. Otherwise it is a persistent kernel, which runs many steps. The hidden units
// are cut into slices of UNITS, and each block owns a `share` of the slices. Their weights stay in
// shared memory if they fit; otherwise each step passes them through it, `held` slices at a time.
// The blocks that together own all units form a group. Each group has its own sequences, and
// synchronises at a barrier after each step.
//
// One launch serves several layers of one size over one LoD, such as the two directions.

enum Cell { GRU, CLASSIC_GRU, LSTM };
constexpr int UNITS = 4, RANKS = 8;  // a warp's tile, with one lane for each (unit, rank)
constexpr int TEAM = 128;            // a warp for each gate
constexpr int MAX_TEAMS = 4;
constexpr int COUNTER_PITCH = 32;    // a cache line for each group's barrier

// `table` holds the first row of each step and two copies of the end. Then come, by rank, each
// sequence's number, its first row and its last row.
struct Schedule {
    const Int* table;
    Int steps, count, reverse;

    DEVICE Int sequence(Int rank) const { return table[steps + 2 + rank]; }
    DEVICE Int direction() const { return reverse ? -1 : 1; }
    DEVICE Int row(Int step, Int rank) const {
        return table[steps + 2 + (reverse ? 2 : 1) * count + rank] + direction() * step;
    }
};

struct Step {
    Int number, start, active, active_next;

    DEVICE Step(const Schedule& schedule, Int step) : number(step), start(schedule.table[step]) {
        active = schedule.table[step + 1] - start;
        active_next = schedule.table[step + 2] - schedule.table[step + 1];
    }
};

// The rows that a phase multiplies by the weights of the gates from `first_gate` up to `end_gate`.
template <class T> struct Factor {
    const T* x;
    Int rows, pitch, gate_pitch;
    int first_gate, end_gate;
};

// What both directions share. `extra` is a GRU's bias or an LSTM's peepholes, if it has them. A row
// of `saved` holds the activated gates; a GRU's fourth part is what its reset gate multiplies, and a
// classic GRU's is the state after the reset.
template <class T> struct Layer {
    Int cell, size;
    Schedule schedule;
    const T *weight, *extra, *initial_cell;
    T *before, *saved, *cells;

    DEVICE int gates() const { return cell == LSTM ? 4 : 3; }
    DEVICE int phases() const { return cell == CLASSIC_GRU ? 2 : 1; }
    DEVICE T extra_at(int part, Int unit) const { return extra ? extra[part * size + unit] : T(0); }
    DEVICE T old_state(const Step& step, Int rank, Int row, Int unit) const {
        if (cell != LSTM) return before[(step.start + rank) * size + unit];
        if (step.number) return cells[(row - schedule.direction()) * size + unit];
        return initial_cell ? initial_cell[schedule.sequence(rank) * size + unit] : T(0);
    }
};

template <class T> struct Forward : Layer<T> {
    static constexpr bool BACKWARD = false;
    const T* given;
    T* hidden;

    struct Loaded { Int row; T given[4], extra[3], old; };

    DEVICE T weight_at(int gate, Int unit, Int k) const {
        return this->weight[(k * this->gates() + gate) * this->size + unit];
    }

    DEVICE Factor<T> factor(const Step& step, int phase) const {
        Int size = this->size;
        if (phase) return {this->saved + (4 * step.start + 3) * size, step.active, 4 * size, 0, 2, 3};
        int end_gate = this->cell == CLASSIC_GRU ? 2 : this->gates();
        return {this->before + step.start * size, step.active, size, 0, 0, end_gate};
    }

    DEVICE Loaded load(const Step& step, Int rank, Int unit) const {
        Loaded loaded;
        loaded.row = this->schedule.row(step.number, rank);
        const T* own = given + loaded.row * this->gates() * this->size + unit;
#pragma unroll
        for (int gate = 0; gate < 4; ++gate) {
            loaded.given[gate] = gate < this->gates() ? own[gate * this->size] : T(0);
            if (gate < 3) loaded.extra[gate] = this->extra_at(gate, unit);
        }
        loaded.old = this->old_state(step, rank, loaded.row, unit);
        return loaded;
    }

    DEVICE void finish(
        const Step& step, int phase, Int rank, Int unit, const Loaded& in, const T (&product)[4]
    ) const {
        Int size = this->size;
        T* saved = this->saved + (step.start + rank) * 4 * size + unit;
        T state;
        if (this->cell == LSTM) {
            T sum_ingate = in.given[0] + product[0], sum_forget = in.given[1] + product[1];
            T sum_output = in.given[3] + product[3];
            if (this->extra) sum_ingate += in.extra[0] * in.old, sum_forget += in.extra[1] * in.old;
            T ingate = sigmoid(sum_ingate), forget = sigmoid(sum_forget);
            T candidate = tanh(in.given[2] + product[2]), cell = forget * in.old + ingate * candidate;
            T output = sigmoid(this->extra ? sum_output + in.extra[2] * cell : sum_output);
            saved[0] = ingate, saved[size] = forget, saved[2 * size] = candidate, saved[3 * size] = output;
            this->cells[in.row * size + unit] = cell;
            state = output * tanh(cell);
        } else {
            T update, share = product[2];
            if (phase) {
                update = saved[size];
            } else {
                T reset = saved[0] = sigmoid(in.given[0] + (product[0] + in.extra[0]));
                update = saved[size] = sigmoid(in.given[1] + (product[1] + in.extra[1]));
                if (this->cell == CLASSIC_GRU) {
                    saved[3 * size] = reset * in.old;
                    return;
                }
                share = reset * (saved[3 * size] = share + in.extra[2]);
            }
            T candidate = saved[2 * size] = tanh(in.given[2] + share);
            state = candidate + update * (in.old - candidate);
        }
        hidden[in.row * size + unit] = state;
        if (rank < step.active_next) this->before[(step.start + step.active + rank) * size + unit] = state;
    }
};

// `carry` [ranks, size] is the part of the previous state's gradient that bypasses the weight; for
// an LSTM, it is the cell's gradient. The caller sums `d_peepholes` [rows, 3 * size] over the rows.
template <class T> struct Backward : Layer<T> {
    static constexpr bool BACKWARD = true;
    const T *d_hidden, *d_cells;
    T *d_given, *d_products, *d_peepholes, *carry;

    struct Loaded { Int row; T saved[4], extra[3], old, cell, d_hidden, d_cell, carry; };

    DEVICE T weight_at(int gate, Int unit, Int k) const {
        return this->weight[(unit * this->gates() + gate) * this->size + k];
    }

    DEVICE Factor<T> factor(const Step& step, int phase) const {
        Int size = this->size, pitch = this->gates() * size;
        if (phase) return {d_products + step.start * pitch, step.active, pitch, size, 2, 3};
        int end_gate = this->cell == CLASSIC_GRU ? 2 : this->gates();
        const T* following = d_products + (step.start + step.active) * pitch;
        return {following, step.active_next, pitch, size, 0, end_gate};
    }

    DEVICE Loaded load(const Step& step, Int rank, Int unit) const {
        Loaded loaded;
        loaded.row = this->schedule.row(step.number, rank);
        Int size = this->size, at = loaded.row * size + unit;
#pragma unroll
        for (int gate = 0; gate < 4; ++gate) {
            loaded.saved[gate] = this->saved[((step.start + rank) * 4 + gate) * size + unit];
            if (gate < 3) loaded.extra[gate] = this->extra_at(gate, unit);
        }
        loaded.old = this->old_state(step, rank, loaded.row, unit);
        loaded.cell = this->cells ? this->cells[at] : T(0);
        loaded.d_hidden = d_hidden ? d_hidden[at] : T(0);
        loaded.d_cell = d_cells ? d_cells[at] : T(0);
        loaded.carry = carry[rank * size + unit];
        return loaded;
    }

    DEVICE void finish(
        const Step& step, int phase, Int rank, Int unit, const Loaded& in, const T (&product)[4]
    ) const {
        Int size = this->size, pitch = this->gates() * size;
        T* for_given = d_given + in.row * pitch + unit;
        T* for_product = d_products + (step.start + rank) * pitch + unit;
        auto send = [&](int gate, T value) { for_given[gate * size] = for_product[gate * size] = value; };
        T arrived = (product[0] + product[1]) + (product[2] + product[3]);
        T carried = phase || rank < step.active_next ? in.carry : T(0);
        if (this->cell == LSTM) {
            T ingate = in.saved[0], forget = in.saved[1], candidate = in.saved[2], output = in.saved[3];
            T d_state = in.d_hidden + arrived, squashed = tanh(in.cell);
            T d_output = d_state * squashed * output * (1 - output);
            T d_cell = in.d_cell + carried + d_state * output * (1 - squashed * squashed);
            if (this->extra) d_cell += d_output * in.extra[2];
            T d_ingate = d_cell * candidate * ingate * (1 - ingate);
            T d_forget = d_cell * in.old * forget * (1 - forget);
            send(0, d_ingate), send(1, d_forget), send(3, d_output);
            send(2, d_cell * ingate * (1 - candidate * candidate));
            carried = d_cell * forget;
            if (this->extra) carried += d_ingate * in.extra[0] + d_forget * in.extra[1];
            if (d_peepholes) {
                T* own = d_peepholes + in.row * 3 * size + unit;
                own[0] = d_ingate * in.old, own[size] = d_forget * in.old;
                own[2 * size] = d_output * in.cell;
            }
        } else if (phase) {
            T reset = in.saved[0];
            send(0, arrived * in.old * reset * (1 - reset));
            carried += arrived * reset;
        } else {
            T reset = in.saved[0], update = in.saved[1], candidate = in.saved[2];
            T d_state = in.d_hidden + arrived + carried;
            T d_candidate = d_state * (1 - update) * (1 - candidate * candidate);
            send(1, d_state * (in.old - candidate) * update * (1 - update));
            send(2, d_candidate);
            if (this->cell == GRU) {
                send(0, d_candidate * in.saved[3] * reset * (1 - reset));
                for_product[2 * size] = d_candidate * reset;
            }
            carried = d_state * update;
        }
        carry[rank * size + unit] = carried;
    }
};

// `products` is [active, gates * size] forward, and [rows of the factor, size] backward.
template <class T, class Pass> DEVICE void run_step(
    const Pass& pass, const T* products, Int number, int phase
) {
    Step step(pass.schedule, number);
    Factor<T> factor = pass.factor(step, phase);
    EACH(i, step.active * pass.size) {
        Int rank = quotient(i, pass.size), unit = i - rank * pass.size;
        T product[4] = {};
        if (Pass::BACKWARD) {
            if (rank < factor.rows) product[0] = products[i];
        } else {
#pragma unroll
            for (int gate = 0; gate < 4; ++gate)
                if (factor.first_gate <= gate && gate < factor.end_gate)
                    product[gate] = products[(rank * pass.gates() + gate) * pass.size + unit];
        }
        pass.finish(step, phase, rank, unit, pass.load(step, rank, unit), product);
    }
}

// Up to RANKS rows of `x` times `weights` [UNITS, size]. Lane l gets (l / UNITS, l % UNITS).
template <class T> DEVICE T warp_product(const T* x, int rows, int pitch, const T* weights, int size) {
    int lane = threadIdx.x % 32;
    T sums[32] = {};
    constexpr int AHEAD = 16 / sizeof(T);  // loads in flight for each row
    for (int base = lane; base < size; base += 32 * AHEAD) {
        T values[AHEAD][RANKS];
#pragma unroll
        for (int turn = 0; turn < AHEAD; ++turn)
#pragma unroll
            for (int rank = 0; rank < RANKS; ++rank)
                values[turn][rank] = rank < rows && base + 32 * turn < size ? x[rank * pitch + base + 32 * turn] : T(0);
#pragma unroll
        for (int turn = 0; turn < AHEAD; ++turn) {
            if (base + 32 * turn >= size) break;
#pragma unroll
            for (int unit = 0; unit < UNITS; ++unit) {
                T weight = weights[unit * size + base + 32 * turn];
#pragma unroll
                for (int rank = 0; rank < RANKS; ++rank)
                    sums[rank * UNITS + unit] += values[turn][rank] * weight;
            }
        }
    }
    // Each round, a lane hands half of its sums to its partner and adds what it gets to the rest.
#pragma unroll
    for (int round = 0; round < 5; ++round) {
        const int half = 16 >> round;
#pragma unroll
        for (int at = 0; at < 16; ++at) {
            if (at >= half) continue;
            T stays = lane & half ? sums[at + half] : sums[at];
            T leaves = lane & half ? sums[at] : sums[at + half];
            sums[at] = stays + __shfl_xor_sync(WARP, leaves, half);
        }
    }
    return sums[0];
}

// A barrier across a group's blocks. It needs a cooperative launch, which runs all blocks at once.
DEVICE void group_barrier(unsigned* counter, unsigned arrivals) {
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        atomicAdd(counter, 1u);
        while (int(*(volatile unsigned*)counter - arrivals) < 0) spin_pause();
        __threadfence();
    }
    __syncthreads();
}

// Fills `weights` [count, gates, UNITS, size] for the slices from `first`.
template <class T, class Pass> DEVICE void load_slices(
    const Pass& pass, T* weights, int first, int count, int first_gate, int end_gate
) {
    int size = pass.size;
    for (int slice = 0; slice < count; ++slice) {
        for (int gate = first_gate; gate < end_gate; ++gate) {
            T* part = weights + (slice * pass.gates() + gate) * UNITS * size;
#pragma unroll 4
            for (int i = threadIdx.x; i < UNITS * size; i += blockDim.x) {
                // Read the weights in memory order, so that the loads coalesce.
                int own = Pass::BACKWARD ? i / size : i % UNITS, k = Pass::BACKWARD ? i % size : i / UNITS;
                int unit = (first + slice) * UNITS + own;
                part[own * size + k] = unit < size ? pass.weight_at(gate, unit, k) : T(0);
            }
        }
    }
    __syncthreads();
}

// This is `block` of the layer's `blocks`.
template <class T, class Pass> DEVICE void run_persistent(
    const Pass& pass, int block, int blocks, int share, int held, int first_step, unsigned* counters
) {
    int size = pass.size, slices = (size + UNITS - 1) / UNITS, members = (slices + share - 1) / share;
    int groups = blocks / members, group = block / members;
    int first_slice = block % members * share, owned = smaller(share, slices - first_slice);
    int teams = blockDim.x / TEAM, team = threadIdx.x / TEAM, gate = threadIdx.x % TEAM / 32, lane = threadIdx.x % 32;
    T* exchange = (T*)shared_memory;  // [2, teams, 4, 32]
    T* weights = exchange + 2 * blockDim.x;
    if (owned <= held) load_slices(pass, weights, first_slice, owned, 0, pass.gates());
    unsigned arrivals = 0, rounds = 0;
    for (int turn = first_step; turn < pass.schedule.steps; ++turn) {
        Step step(pass.schedule, Pass::BACKWARD ? pass.schedule.steps - 1 - turn + first_step : turn);
        int tiles = (int((step.active + RANKS - 1) / RANKS) + groups - 1 - group) / groups;  // of this group
        for (int phase = 0; tiles && phase < pass.phases(); ++phase) {
            if (rounds) group_barrier(counters + blockIdx.x / members * COUNTER_PITCH, arrivals += members);
            Factor<T> factor = pass.factor(step, phase);
            for (int done = 0; done < owned; done += held) {
                int count = smaller(held, owned - done);
                // The barrier of the last round has followed every use of the earlier weights.
                if (owned > held)
                    load_slices(pass, weights, first_slice + done, count, factor.first_gate, factor.end_gate);
                for (int base = 0; base < tiles * count; base += teams) {
                    int slice = (base + team) % count, first_rank = ((base + team) / count * groups + group) * RANKS;
                    int rank = first_rank + lane / UNITS, unit = (first_slice + done + slice) * UNITS + lane % UNITS;
                    T sum = 0;
                    if (first_rank < factor.rows && factor.first_gate <= gate && gate < factor.end_gate)
                        sum = warp_product(
                            factor.x + first_rank * factor.pitch + gate * factor.gate_pitch,
                            smaller(factor.rows - first_rank, Int(RANKS)), factor.pitch,
                            weights + (slice * pass.gates() + gate) * UNITS * size, size);
                    T* sums = exchange + rounds++ % 2 * blockDim.x + team * TEAM + lane;
                    sums[gate * 32] = rank < factor.rows ? sum : T(0);
                    // The last warp, which a GRU leaves idle, finishes the cells.
                    bool finishes = gate == 3 && rank < step.active && unit < size;
                    typename Pass::Loaded loaded;
                    if (finishes) loaded = pass.load(step, rank, unit);
                    __syncthreads();
                    if (finishes) {
                        const T product[4] = {sums[0], sums[32], sums[64], sums[96]};
                        pass.finish(step, phase, rank, unit, loaded, product);
                    }
                }
            }
        }
    }
}

// `layers` holds LAYER_WORDS for each layer: its products, whether it runs in reverse, the arrays of
// a `Layer`, and those of the pass. Given `counters`, the kernel runs all steps from `step` on.
constexpr int LAYER_WORDS = 14;
#define PASS_PARAMETERS \
    Table layers, Int layer_count, Int cell, Int size, const Int* table, Int steps, Int count, \
    Int step, Int phase, unsigned* counters, Int share, Int held
#define RUN(Pass, ...) \
    auto pass = [&](int layer) { \
        const Int* own = layers.at + layer * LAYER_WORDS; \
        auto at = [&](int word) { return (T*)own[word]; }; \
        Schedule schedule{table, steps, count, own[1]}; \
        return Pass<T>{{cell, size, schedule, at(2), at(3), at(4), at(5), at(6), at(7)}, __VA_ARGS__}; \
    }; \
    int blocks = gridDim.x / int(layer_count); \
    if (counters) \
        run_persistent<T>(pass(blockIdx.x / blocks), blockIdx.x % blocks, blocks, share, held, step, counters); \
    for (int layer = 0; !counters && layer < layer_count; ++layer) \
        run_step<T>(pass(layer), (const T*)layers.at[layer * LAYER_WORDS], step, phase)

template <class T> __global__ void __launch_bounds__(MAX_TEAMS * TEAM) forward(PASS_PARAMETERS) {
    RUN(Forward, at(8), at(9));
}

template <class T> __global__ void __launch_bounds__(MAX_TEAMS * TEAM) backward(PASS_PARAMETERS) {
    RUN(Backward, at(8), at(9), at(10), at(11), at(12), at(13));
}

// Converts between gate orders. Hex digit i of `sources`, from the right, is the block of `size`
// columns that becomes block i, plus 8 if it is negated.
template <class T> __global__ void regroup(
    T* out, Int count, const T* x, const T* bias, Int width, Int size, Int sources
) {
    EACH(i, count) {
        Int column = modulo(i, width), block = quotient(column, size), digit = sources >> 4 * block;
        Int shift = ((digit & 7) - block) * size;
        T value = bias ? x[i + shift] + bias[column + shift] : x[i + shift];
        out[i] = digit & 8 ? -value : value;
    }
}
