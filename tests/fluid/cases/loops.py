"""While, `while_loop` and tensor arrays: nesting, changing shapes, state and gradients."""

import numpy as np


def integer(t, value, dtype="int64"):
    return t.layers.fill_constant([1], dtype, value)


def array_of(t, items):
    array = t.layers.create_array("float32")
    for position, item in enumerate(items):
        t.layers.array_write(item, integer(t, position), array)
    return array


def scalar(t, name, value, dtype="int64"):
    return t.input(name, np.array([value], dtype), shape=[1])


def repeat(t, limit, body):
    i = integer(t, 0)
    going = t.layers.less_than(i, limit)
    loop = t.layers.While(going)
    with loop.block():
        body(i)
        t.layers.increment(i)
        t.layers.less_than(i, limit, cond=going)


def for_each(t, name, values, **outputs):
    t.start()
    results = {}
    for at, value in enumerate(values):
        t.feed[name] = np.array([value], t.feed[name].dtype)
        results.update({"%s%d" % (k, at): v for k, v in t.fetch(**outputs).items()})
    return results


def case_comparisons(t):
    x, y = t.input("x", t.ints(3, 4, 2)), t.input("y", t.ints(3, 4, 2))
    names = ("less_than", "less_equal", "greater_than", "greater_equal", "equal", "not_equal")
    return t.forward(below=x < y, **{n: getattr(t.layers, n)(x, y) for n in names})


def case_increment(t):
    counter = integer(t, 3)
    copy = t.layers.increment(counter, 10, in_place=False)
    t.layers.increment(counter)
    return t.forward(counter=counter, copy=copy)


def case_is_empty(t):
    full, empty = t.input("full", t.rand(2, 3)), t.input("empty", t.rand(0, 3))
    return t.forward(full=t.layers.is_empty(full), empty=t.layers.is_empty(empty))


def case_array_write_and_read(t):
    x = t.input("x", t.rand(5, 2), [[2, 3]])
    array = array_of(t, [x * 2, t.input("y", t.rand(1, 2)), x])
    t.layers.array_write(x + 1, integer(t, 0), array)
    items = {"item%d" % i: t.layers.array_read(array, integer(t, i)) for i in range(3)}
    return t.forward(length=t.layers.array_length(array), **items)


def case_array_concat(t):
    items = [t.input("x%d" % i, t.rand(2, width), grad=True) for i, width in enumerate((1, 3, 2))]
    out, sizes = t.layers.tensor_array_to_tensor(array_of(t, items), axis=1)
    return t.backward(out, sizes=sizes)


def case_array_stack(t):
    items = [t.input("x%d" % i, t.rand(2, 4)) for i in range(3)]
    out, _ = t.layers.tensor_array_to_tensor(array_of(t, items), axis=1, use_stack=True)
    return t.forward(out=out)


def case_while_until_threshold(t):
    value = t.layers.assign(t.input("x", t.rand(2, 2, low=0.5)))
    count, limit = integer(t, 0), t.layers.fill_constant([1], "float32", 40)
    going = t.layers.less_than(t.layers.reduce_sum(value), limit)
    loop = t.layers.While(going)
    with loop.block():
        t.layers.assign(value * 1.5 + 0.1, value)
        t.layers.increment(count)
        t.layers.less_than(t.layers.reduce_sum(value), limit, cond=going)
    return t.forward(value=value, count=count)


def case_while_gradient_through_array(t):
    states = array_of(t, [t.input("x", t.rand(2, 3), grad=True)])
    i, limit = integer(t, 0), integer(t, 3)
    going = t.layers.less_than(i, limit)
    loop = t.layers.While(going)
    with loop.block():
        new = t.layers.fc(t.layers.array_read(states, i), 3, act="tanh")
        t.layers.increment(i)
        t.layers.array_write(new, i, states)
        t.layers.less_than(i, limit, cond=going)
    return t.backward(t.layers.array_read(states, limit))


def case_while_loop(t):
    x, limit = t.input("x", t.rand(2, 3)), t.input("limit", np.array([4], "int64"), shape=[1])
    start = [integer(t, 0), t.layers.zeros([2, 3], "float32")]
    count, total = t.layers.while_loop(
        lambda i, s: i < limit, lambda i, s: [i + 1, s * 0.5 + x], start
    )
    results = t.forward(count=count, total=total)
    t.feed["limit"] = np.array([0], "int64")
    return dict(results, **t.fetch(count_unentered=count, total_unentered=total))


def case_while_grows_a_tensor(t):
    L, x = t.layers, t.input("x", t.rand(2, 3))
    grown = L.assign(x)
    repeat(
        t,
        scalar(t, "n", 3),
        lambda i: L.assign(L.concat([grown, L.reduce_sum(grown, 1, True)], 1), grown),
    )
    return for_each(t, "n", [3, 0, 1], grown=grown)


def case_while_changes_the_rank_op_by_op(t):
    L = t.layers
    x = L.assign(t.input("x", t.rand(2, 3)))
    repeat(t, integer(t, 2), lambda i: L.assign(L.unsqueeze(x, [0]), x))
    return t.forward(x=x)


def case_while_changes_the_lod_depth(t):
    L, like = t.layers, t.input("like", t.rand(4, 1), [[1, 2], [2, 1, 1]])
    x = L.assign(t.input("x", t.rand(4, 2)))
    repeat(t, scalar(t, "n", 2), lambda i: L.assign(L.lod_reset(x * 2, like), x))
    return for_each(t, "n", [2, 0], x=x)


def case_while_first_writes_a_variable(t):
    L, x = t.layers, t.input("x", t.rand(2, 3))
    last = L.create_tensor("float32")
    repeat(t, scalar(t, "n", 3), lambda i: L.assign(x * L.cast(i, "float32"), last))
    return t.forward(last=last)


def case_nested_while(t):
    L, x = t.layers, t.input("x", t.rand(2, 2))
    total = L.zeros([2, 2], "float32")

    def outer(i):
        repeat(t, i + 1, lambda j: L.assign(total * 0.9 + x * L.cast(j, "float32"), total))

    repeat(t, scalar(t, "n", 4), outer)
    return t.forward(total=total)


def case_while_counter_comes_from_data(t):
    L, links = t.layers, t.input("links", np.array([2, 4, 3, 1, 9], "int64"))
    at, hops = integer(t, 0), integer(t, 0)
    going = at < 5
    loop = L.While(going)
    with loop.block():
        L.assign(L.gather(links, at), at)
        L.increment(hops)
        L.assign(at < 5, going)
    return t.forward(at=at, hops=hops)


def case_while_updates_state(t):
    L = t.layers
    total = L.create_global_var([2], 1.0, "float32", persistable=True)
    repeat(t, scalar(t, "n", 2), lambda i: L.assign(total * 2 + 1, total))
    return for_each(t, "n", [2, 0, 3], total=total)


def case_while_slices_by_the_counter(t):
    L, x = t.layers, t.input("x", t.rand(4, 3), shape=[4, 3])
    rows = L.create_array("float32")

    def add_row(i):
        at = L.cast(i, "int32")
        L.array_write(L.slice(x, [0], [at], [at + 1]) * 2, i, rows)

    repeat(t, integer(t, 4), add_row)
    joined, sizes = L.tensor_array_to_tensor(rows, axis=0)
    return t.forward(joined=joined, sizes=sizes, length=L.array_length(rows))


def case_array_from_a_loop_joined_along_columns(t):
    L, x = t.layers, t.input("x", t.rand(2, 3))
    items = L.create_array("float32")
    repeat(t, scalar(t, "n", 3), lambda i: L.array_write(x + L.cast(i, "float32"), i, items))
    wide, sizes = L.tensor_array_to_tensor(items, axis=1)
    deep, _ = L.tensor_array_to_tensor(items, axis=1, use_stack=True)
    return t.forward(wide=wide, sizes=sizes, deep=deep)


def case_array_of_different_ranks_op_by_op(t):
    L = t.layers
    items = L.array_write(t.input("x", t.rand(2, 3)), integer(t, 0))
    L.array_write(t.input("y", t.rand(4)), integer(t, 1), items)
    return t.forward(x=L.array_read(items, integer(t, 0)), y=L.array_read(items, integer(t, 1)))


def case_array_is_fetched(t):
    L = t.layers
    items = L.array_write(t.input("x", t.rand(3, 2), [[1, 2]]), integer(t, 0))
    L.array_write(t.input("y", t.rand(1, 2)), integer(t, 1), items)
    first, second = t.forward(items=items)["items"]
    return {"first": first, "second": second}


def case_while_loop_with_nested_variables(t):
    L, x = t.layers, t.input("x", t.rand(2))

    def body(i, pair, named):
        return [i + 1, [pair[0] + x, pair[1] * 2], {"total": named["total"] + pair[0]}]

    start = [integer(t, 0), [L.ones([2], "float32"), L.ones([2], "float32")]]
    _, pair, named = L.while_loop(lambda i, *_: i < 3, body, start + [{"total": x * 1.0}])
    return t.forward(a=pair[0], b=pair[1], total=named["total"])


def case_while_loop_holds_a_cond(t):
    L, n = t.layers, t.layers.assign(scalar(t, "n", 6))

    def body(n, steps):
        return [L.cond(n % 2 == 0, lambda: n // 2, lambda: n * 3 + 1), steps + 1]

    _, steps = L.while_loop(lambda n, steps: n > 1, body, [n, integer(t, 0)])
    return for_each(t, "n", [6, 1, 7], steps=steps)
