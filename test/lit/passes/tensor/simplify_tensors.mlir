// RUN: fuser-opt %s -p simplify-tensors | filecheck %s

// Library calls may draw random numbers, so they are dropped but never shared.
// CHECK-LABEL: fuser.program dead_and_repeated
// CHECK-NEXT: %x = ftensor.input 0
// CHECK-NEXT: %unused = ftensor.input 1
// CHECK-NEXT: %a = ftensor.map exp(%x)
// CHECK-NEXT: %c = ftensor.library draw(%a)
// CHECK-NEXT: %d = ftensor.library draw(%a)
// CHECK-NEXT: ftensor.output
fuser.program dead_and_repeated {
  %x = ftensor.input 0 : f32[4]
  %unused = ftensor.input 1 : f32[4]
  %a = ftensor.map exp(%x) : f32[4]
  %b = ftensor.map exp(%x) : f32[4]
  %c = ftensor.library draw(%a) : f32[4]
  %d = ftensor.library draw(%b) : f32[4]
  %dead = ftensor.library draw(%b) : f32[4]
  ftensor.output %c
  ftensor.output %d
}

// CHECK-LABEL: fuser.program folded
// CHECK: %back = ftensor.constant 256.0 : f32[4]
// CHECK-NEXT: %none = ftensor.constant false : bool[]
fuser.program folded sizes (n = 4) assume (n >= 2) {
  %c = ftensor.constant 257.0 : f32[4]
  %narrow = ftensor.map cast(%c) : bf16[4]
  %back = ftensor.map cast(%narrow) : f32[4]
  %n = ftensor.index n : i64[]
  %zero = ftensor.constant 0 : i64[]
  %none = ftensor.map eq(%n, %zero) : bool[]
  ftensor.output %back
  ftensor.output %none
}

// What was computed is still returned in memory of its own.
// CHECK-LABEL: fuser.program casts
// CHECK: %narrow = ftensor.map cast(%x) : bf16[4]
// CHECK-NEXT: %rounded = ftensor.map cast(%narrow) : f32[4]
// CHECK-NEXT: %[[COPY:.*]] = ftensor.map cast(%x) : f32[4]
// CHECK-NEXT: ftensor.output %[[COPY]]
// CHECK-NEXT: ftensor.output %rounded
fuser.program casts {
  %x = ftensor.input 0 : f32[4]
  %wide = ftensor.map cast(%x) : f64[4]
  %same = ftensor.map cast(%wide) : f32[4]
  %narrow = ftensor.map cast(%wide) : bf16[4]
  %rounded = ftensor.map cast(%narrow) : f32[4]
  ftensor.output %same
  ftensor.output %rounded
}

// Adding 0.0 turns -0.0 into 0.0, and a third is not exact.
// CHECK-LABEL: fuser.program identities
// CHECK: %c = ftensor.map mul(%x, %x)
// CHECK-NEXT: %[[HALF:.*]] = ftensor.constant 0.5
// CHECK-NEXT: %d = ftensor.map mul(%c, %[[HALF]])
// CHECK-NEXT: %e = ftensor.map add(%d, %zero)
// CHECK-NEXT: %f = ftensor.map div(%e, %three)
fuser.program identities {
  %x = ftensor.input 0 : f32[4]
  %minus_zero = ftensor.constant -0.0 : f32[]
  %zero = ftensor.constant 0.0 : f32[]
  %one = ftensor.constant 1.0 : f32[]
  %two = ftensor.constant 2.0 : f32[]
  %three = ftensor.constant 3.0 : f32[]
  %a = ftensor.map mul(%one, %x) : f32[4]
  %b = ftensor.map add(%a, %minus_zero) : f32[4]
  %c = ftensor.map pow(%b, %two) : f32[4]
  %d = ftensor.map div(%c, %two) : f32[4]
  %e = ftensor.map add(%d, %zero) : f32[4]
  %f = ftensor.map div(%e, %three) : f32[4]
  ftensor.output %f
}

// CHECK-LABEL: fuser.program views_cancel
// CHECK-NEXT: ftensor.input
// CHECK-NEXT: ftensor.output %x
fuser.program views_cancel {
  %x = ftensor.input 0 : f32[4, 1, 6]
  %a = ftensor.squeeze %x axes [1] : f32[4, 6]
  %b = ftensor.broadcast %a axes [0, 2] : f32[4, 1, 6]
  %c = ftensor.permute %b axes [2, 0, 1] : f32[6, 4, 1]
  %d = ftensor.permute %c axes [1, 2, 0] : f32[4, 1, 6]
  %e = ftensor.reshape %d : f32[24]
  %f = ftensor.reshape %e : f32[4, 1, 6]
  %head = ftensor.slice %f start [0, 0, 0] step [1, 1, 1] : f32[4, 1, 2]
  %tail = ftensor.slice %f start [0, 0, 2] step [1, 1, 1] : f32[4, 1, 4]
  %g = ftensor.cat (%head, %tail) axis 2 : f32[4, 1, 6]
  ftensor.output %g
}

// CHECK-LABEL: fuser.program pieces
// CHECK: %rotated = ftensor.cat (%tail, %head)
// CHECK-NEXT: %inside = ftensor.slice %x start [3] step [2] : f32[2]
// CHECK-NEXT: %across = ftensor.slice %rotated
fuser.program pieces {
  %x = ftensor.input 0 : f32[6]
  %head = ftensor.slice %x start [0] step [1] : f32[2]
  %tail = ftensor.slice %x start [2] step [1] : f32[4]
  %rotated = ftensor.cat (%tail, %head) axis 0 : f32[6]
  %inside = ftensor.slice %rotated start [1] step [2] : f32[2]
  %across = ftensor.slice %rotated start [3] step [1] : f32[2]
  ftensor.output %inside
  ftensor.output %across
}

// CHECK-LABEL: fuser.program before_broadcast
// CHECK: %[[SMALL:.*]] = ftensor.map exp(%v) : f32[4]
// CHECK-NEXT: %[[COLUMN:.*]] = ftensor.broadcast %[[SMALL]] axes [0] : f32[4, 1]
// CHECK-NEXT: %y = ftensor.map mul(%x, %[[COLUMN]]) : f32[4, 6]
fuser.program before_broadcast {
  %x = ftensor.input 0 : f32[4, 6]
  %v = ftensor.input 1 : f32[4]
  %wide = ftensor.broadcast %v axes [0] : f32[4, 6]
  %e = ftensor.map exp(%wide) : f32[4, 6]
  %y = ftensor.map mul(%x, %e) : f32[4, 6]
  ftensor.output %y
}

// CHECK-LABEL: fuser.program over_expanded_axes
// CHECK: %[[TERM:.*]] = ftensor.map add(%v, %{{.*}}) : f32[4]
// CHECK: %[[SIX:.*]] = ftensor.constant 6.0 : f32[]
// CHECK-NEXT: %sum = ftensor.map mul(%[[TERM]], %[[SIX]]) : f32[4]
// CHECK-NEXT: %prod = ftensor.reduce prod(%wide) axes [1]
// CHECK-NEXT: ftensor.output %sum
// CHECK-NEXT: %[[MAX:.*]] = ftensor.map cast(%v) : f32[4]
// CHECK-NEXT: ftensor.output %[[MAX]]
fuser.program over_expanded_axes {
  %v = ftensor.input 0 : f32[4]
  %wide = ftensor.broadcast %v axes [0] : f32[4, 6]
  %sum = ftensor.reduce sum(%wide) axes [1] : f32[4]
  %max = ftensor.reduce max(%wide) axes [1] : f32[4]
  %prod = ftensor.reduce prod(%wide) axes [1] : f32[4]
  ftensor.output %sum
  ftensor.output %max
  ftensor.output %prod
}

// CHECK-LABEL: fuser.program sum_of_sum
// CHECK: ftensor.reduce sum(%x) axes [0, 1] : f32[5]
// CHECK-NEXT: %shared = ftensor.reduce sum(%x) axes [2] : f32[3, 4]
// CHECK-NEXT: %c = ftensor.reduce sum(%shared) axes [0] : f32[4]
fuser.program sum_of_sum {
  %x = ftensor.input 0 : f32[3, 4, 5]
  %a = ftensor.reduce sum(%x) axes [1] : f32[3, 5]
  %kept = ftensor.reshape %a : f32[3, 1, 5]
  %b = ftensor.reduce sum(%kept) axes [0, 1] : f32[5]
  %shared = ftensor.reduce sum(%x) axes [2] : f32[3, 4]
  %c = ftensor.reduce sum(%shared) axes [0] : f32[4]
  ftensor.output %b
  ftensor.output %shared
  ftensor.output %c
}

// CHECK-LABEL: fuser.program one_hot
// CHECK: ftensor.gather {{.*}} axes [-1] indices (%label) : i64[4, 1]
// CHECK: %y = ftensor.map where({{.*}}) : f32[4, 9]
// CHECK-NEXT: %z = ftensor.scatter
fuser.program one_hot {
  %label = ftensor.input 0 : i64[4, 1]
  %one = ftensor.input 1 : f32[4, 1]
  %two = ftensor.input 2 : f32[4, 2]
  %zeros = ftensor.constant 0.0 : f32[4, 9]
  %y = ftensor.scatter %one into %zeros axes [0, -1] indices (%label) : f32[4, 9]
  %z = ftensor.scatter %two into %zeros axes [0, -1] indices (%label) : f32[4, 9]
  ftensor.output %y
  ftensor.output %z
}

// Each of these changes the sign of some zero.
// CHECK-LABEL: fuser.program signs_of_zero
// CHECK-DAG: %plus = ftensor.map add(%x, %zero)
// CHECK-DAG: %minus = ftensor.map sub(%x, %negative)
// CHECK-DAG: %times = ftensor.map mul(%x, %zero)
// CHECK-DAG: ftensor.map add(%{{.*}}, %zero) : f32[4]{{$}}
fuser.program signs_of_zero {
  %x = ftensor.input 0 : f32[4, 1]
  %zero = ftensor.constant 0.0 : f32[]
  %negative = ftensor.constant -0.0 : f32[]
  %plus = ftensor.map add(%x, %zero) : f32[4, 1]
  %minus = ftensor.map sub(%x, %negative) : f32[4, 1]
  %times = ftensor.map mul(%x, %zero) : f32[4, 1]
  %total = ftensor.reduce sum(%x) axes [1] : f32[4]
  ftensor.output %plus
  ftensor.output %minus
  ftensor.output %times
  ftensor.output %total
}

// 41 * (1 / 41) is less than 1.
// CHECK-LABEL: fuser.program inexact_reciprocal
// CHECK: %q = ftensor.map div(%x, %n)
fuser.program inexact_reciprocal {
  %x = ftensor.input 0 : f32[4]
  %n = ftensor.constant 41.0 : f32[]
  %q = ftensor.map div(%x, %n) : f32[4]
  ftensor.output %q
}
