# RUN: %python %s | filecheck %s

from support import MN, M, N, show, tkl, tkw


# CHECK-LABEL: kernel short_rows_are_joined
# CHECK: extent=3072
# CHECK-NOT: dim N
@show("join_short_rows", subs={N: 3})
def short_rows_are_joined(x: MN, out: MN):
    tkw.write(tkw.read(x) * 2.0, out)


# CHECK-LABEL: kernel a_broadcast_keeps_the_rows
# CHECK: dim M: extent=1024
# CHECK: dim N: extent=3
@show("join_short_rows", subs={N: 3})
def a_broadcast_keeps_the_rows(x: MN, scale: tkl.Memory[N, tkl.f32], out: MN):
    tkw.write(tkw.read(x) * tkw.read(scale), out)


# CHECK-LABEL: kernel a_shift_is_part_of_the_address
# CHECK: read x[@M, @N - 1]
@show("simplify")
def a_shift_is_part_of_the_address(x: MN, out: MN):
    tkw.write(tkw.read(x, at={N: tkw.self_index(N, tkl.i32) - 1}), out)


# CHECK-LABEL: kernel steps_along_rows_go_by_strips
# CHECK: iterate
# CHECK: read x
# CHECK: iterate
@show("strip_mine", [tkw.TilingConstraint(N, 1)])
def steps_along_rows_go_by_strips(x: MN, out: MN):
    @tkw.iterate(N, init_args=[tkl.Register[M, tkl.f32](0.0)])
    def state(h):
        h = tkw.tanh(h + tkw.read(x))
        tkw.write(h, out)
        return h
