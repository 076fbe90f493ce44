// An [n, 1, 1, 1] input that is used both directly and through a squeeze and a broadcast must be
// read at the index of the nest that its readers end up in: in serial loops and on hardware alike.

// RUN: fuser-opt %s -p segment,lower-to-iter,max-inline-position | filecheck %s --check-prefix=SERIAL
// RUN: fuser-opt %s -p segment,lower-to-iter,max-inline-position,lower-to-loop --run | filecheck %s
// RUN: fuser-opt %s --run | filecheck %s

// One load serves both uses, inside the loop over n and outside the others.
// SERIAL:      %[[N:.*]] = fiter.axis 5
// SERIAL:      %[[SCALE:.*]] = fiter.load %scale[[[N]], 0, 0, 0] in %{{.*}} at 1{{$}}
// SERIAL-NOT:  fiter.load %scale
// SERIAL-DAG:  %direct = fiter.map mul(%{{.*}}, %[[SCALE]]) in %{{.*}} at 4
// SERIAL-DAG:  %e = fiter.map exp(%[[SCALE]]) in %{{.*}} at 1
// SERIAL:      fiter.map add(%direct, %e) in %{{.*}} at 4

// CHECK: output 0 : f32[5, 3, 4, 8] matches the tensor evaluator
fuser.program squeezed_and_not {
  %x = ftensor.input 0 : f32[5, 3, 4, 8]
  %scale = ftensor.input 1 : f32[5, 1, 1, 1]
  %direct = ftensor.map mul(%x, %scale) : f32[5, 3, 4, 8]
  %flat = ftensor.squeeze %scale axes [1, 2, 3] : f32[5]
  %e = ftensor.map exp(%flat) : f32[5]
  %back = ftensor.broadcast %e axes [0] : f32[5, 1, 1, 1]
  %y = ftensor.map add(%direct, %back) : f32[5, 3, 4, 8]
  ftensor.output %y
}
