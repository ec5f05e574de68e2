# RUN: %python %s | filecheck %s

from support import MK, MN, VECTOR, K, M, N, show, tkw, zeros


# CHECK-LABEL: kernel broadcasts_repeats_and_dead_code
# CHECK: %0 = read x
# CHECK-NEXT: %1 = exp %0 : f32[M]
# CHECK-NEXT: %2 = add %1, %1 : f32[M]
# CHECK-NEXT: write %2 out
@show("simplify")
def broadcasts_repeats_and_dead_code(x: VECTOR, out: MN):
    tkw.sqrt(tkw.read(x))
    tkw.write(tkw.exp(tkw.broadcast(tkw.read(x), [M, N])) + tkw.exp(tkw.read(x)), out)


# CHECK-LABEL: kernel written_memory_is_read_again
# CHECK: read x
# CHECK: write
# CHECK: read x
@show("simplify")
def written_memory_is_read_again(x: VECTOR):
    tkw.write(-tkw.read(x), x)
    tkw.write(-tkw.read(x), x)


# CHECK-LABEL: kernel invariants_leave_the_loop
# CHECK: read scale
# CHECK-NEXT: exp
# CHECK-NEXT: iterate
# CHECK: read x
@show("hoist_invariants")
def invariants_leave_the_loop(x: MK, scale: VECTOR, out: VECTOR):
    @tkw.iterate(K, init_args=[zeros(M)])
    def total(acc):
        return tkw.sum(tkw.read(x) * tkw.exp(tkw.read(scale)), acc, dim=K)

    tkw.write(total, out)
