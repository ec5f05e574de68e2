# RUN: %python %s | filecheck %s

from support import GPU_TILES, MK, MN, NK, VECTOR, K, M, N, product, show, tkl, tkw

from wave_lang.kernel.lang.global_symbols import WORKGROUP_0, WORKGROUP_1

i, j = map(tkw.IndexMapping.iterator, range(2))


# CHECK-LABEL: func.func @wave_rows_by_index
# CHECK-NOT: vector.gather
# CHECK: vector.load
# CHECK-NOT: vector.gather
@show("mlir")
def rows_by_index(table: NK, ids: tkl.Memory[M, tkl.i64], out: MK):
    by_row = tkw.IndexMapping(2, {N: tkw.IndexMapping.dynamic_val(0), K: j}, {M: i, K: j})
    tkw.write(tkw.read(table, mapping=by_row, mapping_dynamic_vals=[tkw.read(ids)]), out)


# CHECK-LABEL: func.func @wave_runs_of_seven
# CHECK-NOT: vector.gather
# CHECK: vector.load
# CHECK: vector.load
# CHECK: arith.select {{.*}} vector<8xf32>
@show("mlir", subs={M: 56, N: 72})
def runs_of_seven(x: tkl.Memory[N, tkl.f32], out: VECTOR):
    tkw.write(tkw.read(x, mapping=tkw.IndexMapping(1, {N: i // 7 * 9 + i % 7}, {M: i})), out)


# CHECK-LABEL: func.func @wave_a_true_gather_leaves_the_rest_in_vectors
# CHECK: vector.gather
# CHECK: math.sqrt {{.*}} : vector<8xf32>
# CHECK: vector.store
@show("mlir")
def a_true_gather_leaves_the_rest_in_vectors(x: VECTOR, ids: tkl.Memory[M, tkl.i32], out: VECTOR):
    by_id = tkw.IndexMapping(1, {M: tkw.IndexMapping.dynamic_val(0)}, {M: i})
    tkw.write(tkw.sqrt(tkw.read(x, mapping=by_id, mapping_dynamic_vals=[tkw.read(ids)])), out)


# CHECK-LABEL: kernel packed_values_are_read_where_they_are_used
# CHECK-NOT: dim (K/2)
# CHECK: read x[@M, floordiv(@K, 2)]
# CHECK-NOT: take
@show("tracing")
def packed_values_are_read_where_they_are_used(x: tkl.Memory[M, K / 2, tkl.i8], out: MK):
    tkw.write(tkw.bitcast(tkw.read(x), tkl.f4e2m1fn), out)


# CHECK-LABEL: kernel a_permutation_of_workgroups_is_undone
# CHECK: dim M: {{.*}} start=64*$WG0 waves
@show("restore_order", [*GPU_TILES, tkw.ReorderingConstraint((WORKGROUP_0 + WORKGROUP_1) % 16, 0)])
def a_permutation_of_workgroups_is_undone(a: MK, b: NK, c: MN):
    tkw.write(product(a, b), c)


# CHECK-LABEL: kernel any_other_order_stays
# CHECK: dim M: {{.*}} start=64*mod($WG0, 15)
@show("restore_order", [*GPU_TILES, tkw.ReorderingConstraint(WORKGROUP_0 % 15, 0)])
def any_other_order_stays(a: MK, b: NK, c: MN):
    tkw.write(product(a, b), c)
