// RUN: fuser-opt %s -p relax-precision | filecheck %s

// CHECK-LABEL: fuser.program narrowed
// CHECK: %b = ftensor.map fma(%x, %y, %x)
// CHECK: ftensor.map exp_approx(%[[POWER:.*]]) :
// CHECK-NOT: ftensor.map exp
// CHECK: %c = ftensor.map logistic_approx(%b, %[[POWER]]) :
// CHECK: %d = ftensor.map div(
fuser.program narrowed {
  %x = ftensor.input 0 : f32[4]
  %y = ftensor.input 1 : f32[4]
  %a = ftensor.map mul(%x, %y) : f32[4]
  %b = ftensor.map add(%x, %a) : f32[4]
  %c = ftensor.map silu(%b) : f32[4]
  %d = ftensor.map sigmoid(%b) : f32[4]
  %half = ftensor.map cast(%c) : f16[4]
  %total = ftensor.reduce sum(%d) axes [0] : f32[]
  ftensor.output %half
  ftensor.output %total
}

// CHECK-LABEL: fuser.program also_returned
// CHECK: %e = ftensor.map exp(%x)
fuser.program also_returned {
  %x = ftensor.input 0 : f32[4]
  %e = ftensor.map exp(%x) : f32[4]
  %total = ftensor.reduce sum(%e) axes [0] : f32[]
  ftensor.output %e
  ftensor.output %total
}

// CHECK-LABEL: fuser.program product_under_a_maximum
// CHECK: %d = ftensor.map sub(%z, %peak)
// CHECK-NEXT: %e = ftensor.map exp_approx(%d)
fuser.program product_under_a_maximum {
  %x = ftensor.input 0 : f32[4]
  %s = ftensor.input 1 : f32[]
  %z = ftensor.map mul(%x, %s) : f32[4]
  %peak = ftensor.reduce max(%z) axes [0] : f32[]
  %d = ftensor.map sub(%z, %peak) : f32[4]
  %e = ftensor.map exp(%d) : f32[4]
  %half = ftensor.map cast(%e) : bf16[4]
  ftensor.output %half
}

// CHECK-LABEL: fuser.program steps_and_edges
// CHECK: %q = ftensor.map div(%x, %y)
// CHECK: %d = ftensor.map sub(%xx, %yy)
fuser.program steps_and_edges {
  %x = ftensor.input 0 : f32[4]
  %y = ftensor.input 1 : f32[4]
  %q = ftensor.map div(%x, %y) : f32[4]
  %whole = ftensor.map floor(%q) : f32[4]
  %xx = ftensor.map mul(%x, %x) : f32[4]
  %yy = ftensor.map mul(%y, %y) : f32[4]
  %d = ftensor.map sub(%xx, %yy) : f32[4]
  %root = ftensor.map sqrt(%d) : f32[4]
  %both = ftensor.map add(%whole, %root) : f32[4]
  %half = ftensor.map cast(%both) : f16[4]
  ftensor.output %half
}

// CHECK-LABEL: fuser.program sum_that_is_compared
// CHECK: %d = ftensor.map sub(%p, %z)
// CHECK: %e = ftensor.map exp(%d)
fuser.program sum_that_is_compared {
  %x = ftensor.input 0 : f32[4]
  %z = ftensor.input 1 : f32[4]
  %limit = ftensor.input 2 : f32[]
  %p = ftensor.map mul(%x, %x) : f32[4]
  %d = ftensor.map sub(%p, %z) : f32[4]
  %e = ftensor.map exp(%d) : f32[4]
  %total = ftensor.reduce sum(%e) axes [0] : f32[]
  %root = ftensor.map sqrt(%total) : f32[]
  %over = ftensor.map gt(%root, %limit) : bool[]
  ftensor.output %over
}

// CHECK-LABEL: fuser.program sum_that_is_narrowed
// CHECK: %q = ftensor.map div_approx(%x, %y)
fuser.program sum_that_is_narrowed {
  %x = ftensor.input 0 : f32[4]
  %y = ftensor.input 1 : f32[4]
  %q = ftensor.map div(%x, %y) : f32[4]
  %total = ftensor.reduce sum(%q) axes [0] : f32[]
  %half = ftensor.map cast(%total) : bf16[]
  ftensor.output %half
}

// CHECK-LABEL: fuser.program gaussian_gate
// CHECK: ftensor.map exp_flush(
// CHECK: %kept = ftensor.map gelu(%y)
fuser.program gaussian_gate {
  %x = ftensor.input 0 : f32[4]
  %y = ftensor.input 1 : f32[4]
  %gate = ftensor.map gelu(%x) : f32[4]
  %half = ftensor.map cast(%gate) : f16[4]
  %kept = ftensor.map gelu(%y) : f32[4]
  ftensor.output %half
  ftensor.output %kept
}

// An exponential keeps a logarithm far from the edge of its domain, so it may be loose too.
// CHECK-LABEL: fuser.program softplus
// CHECK: %power = ftensor.map exp_approx(%x)
// CHECK: %soft = ftensor.map log1p_approx(%power)
fuser.program softplus {
  %x = ftensor.input 0 : f32[4]
  %power = ftensor.map exp(%x) : f32[4]
  %soft = ftensor.map log1p(%power) : f32[4]
  %half = ftensor.map cast(%soft) : bf16[4]
  ftensor.output %half
}

// A root of what cannot be negative hides as much as any smooth function. One of a difference may be
// NaN after the least error.
// CHECK-LABEL: fuser.program roots
// CHECK: %q = ftensor.map div_approx(%x, %y)
// CHECK: %r = ftensor.map div(%y, %x)
fuser.program roots {
  %x = ftensor.input 0 : f32[4]
  %y = ftensor.input 1 : f32[4]
  %q = ftensor.map div(%x, %y) : f32[4]
  %size = ftensor.map abs(%q) : f32[4]
  %safe = ftensor.map sqrt(%size) : f32[4]
  %a = ftensor.map cast(%safe) : bf16[4]
  %r = ftensor.map div(%y, %x) : f32[4]
  %gap = ftensor.map sub(%r, %x) : f32[4]
  %edgy = ftensor.map sqrt(%gap) : f32[4]
  %b = ftensor.map cast(%edgy) : bf16[4]
  ftensor.output %a
  ftensor.output %b
}
