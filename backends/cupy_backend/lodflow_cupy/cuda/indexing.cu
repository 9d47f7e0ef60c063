// Gather, scatter-add and sorting. A failed range check is reported only at the end of the step, so
// every kernel must stay in bounds for any id.

// `checks` holds (ids, count, low, limit) for each check.
template <class T> __global__ void check_range(Int* flag, Table checks, Int check_count) {
    for (int at = 0; at < check_count; ++at) {
        const Int* check = checks.at + 4 * at;
        const T* ids = (const T*)check[0];
        EACH(i, check[1]) if (ids[i] < check[2] || ids[i] >= check[3]) *flag = 1;
    }
}

template <class T> __global__ void take(
    T* out, Int count, const T* x, const Int* ids, Int height, Int width
) {
    EACH(i, count) {
        Int row = quotient(i, width), id = ids[row];
        out[i] = 0 <= id && id < height ? x[id * width + i - row * width] : T();
    }
}

// Writes row r of part p [*, width] to the row ids[r * pitch + p] of `out`. `parts` holds addresses.
template <class T> __global__ void put_rows(
    T* out, Int count, Int height, Int width, const Int* ids, Int pitch, Table parts, Int part_count
) {
    EACH(i, count) {
        Int row = i, column = next_digit(row, width), part = next_digit(row, part_count);
        Int id = ids[row * pitch + part];
        if (0 <= id && id < height) out[id * width + column] = ((const T*)parts.at[part])[row * width + column];
    }
}

// A stable order in which NaN comes last.
template <class T> DEVICE bool precedes(T a, Int a_place, T b, Int b_place) {
    if (a != a || b != b) return a == a || (b != b && a_place < b_place);
    return a < b || (a == b && a_place < b_place);
}

// Sorts every `run` elements of each row of `x` [*, width], by counting each one's predecessors.
template <class T> __global__ void order_runs(
    Int* order, Int count, const T* x, Int width, Int run
) {
    EACH(i, count) {
        Int place = modulo(i, width), start = quotient(place, run) * run;
        const T* keys = x + i - place + start;
        int own = place - start, size = smaller(run, width - start), rank = 0;
        T key = keys[own];
#pragma unroll 8
        for (int other = 0; other < size; ++other) rank += precedes(keys[other], other, key, own);
        order[i - own + rank] = place;
    }
}

// Merges pairs of sorted runs: each element finds its rank in the other run.
template <class T> __global__ void merge_runs(
    Int* merged, Int count, const Int* order, const T* x, Int width, Int run
) {
    EACH(i, count) {
        Int at = modulo(i, width), row = i - at, own = quotient(at, run), place = order[i];
        Int start = smaller((own ^ 1) * run, width), low = start, high = smaller(start + run, width);
        while (low < high) {
            Int middle = (low + high) / 2, other = order[row + middle];
            if (precedes(x[row + other], other, x[row + place], place)) low = middle + 1;
            else high = middle;
        }
        merged[i - (own & 1) * run + low - start] = place;
    }
}

// Adds `rows` to `table` at `ids`, or subtracts them times `rate`. `order` sorts the ids, and the
// first row of each id sums the others: unlike atomics, this gives the same bits in every run.
template <class T> __global__ void add_rows(
    T* table, Int count, const T* rows, const Int* ids, const Int* order, Int id_count,
    Int height, Int width, const T* rate
) {
    EACH(i, count) {
        Int at = quotient(i, width), column = i - at * width, id = ids[order[at]];
        if (id < 0 || id >= height || (at && ids[order[at - 1]] == id)) continue;
        // Find the end of this id's rows by exponential search, so that the loads below can
        // overlap.
        Int end = at + 1, reach = 1;
        for (; end + reach <= id_count && ids[order[end + reach - 1]] == id; reach *= 2) end += reach;
        for (reach /= 2; reach; reach /= 2)
            if (end + reach <= id_count && ids[order[end + reach - 1]] == id) end += reach;
        KahanSum<T> total;
#pragma unroll 8
        for (; at < end; ++at) total += rows[order[at] * width + column];
        T& cell = table[id * width + column];
        cell = rate ? cell - *rate * total.value : cell + total.value;
    }
}

template <class T> __global__ void first_occurrence(
    Int* out, Int count, const T* ids, const Int* order
) {
    EACH(i, count) {
        Int low = 0, high = count;
        while (low < high) {
            Int middle = (low + high) / 2;
            if (ids[order[middle]] < ids[i]) low = middle + 1; else high = middle;
        }
        out[i] = ids[i] < 0 ? -1 : order[low];
    }
}
