// RUN: fuser-opt %s --print-op-generic | fuser-opt | filecheck %s

fuser.program everything {
} schedule {
  %row = fiter.axis ?
  %col = fiter.axis ?
  %step, %part = fiter.split %col by 4
  %lane = fiter.parallelize %part lanes
  %x = fschedule.match x (%row, %col) optional
  %tile = fschedule.cache_after %x
  fschedule.space %tile shared
  fschedule.layout %tile as (%row, %step, %part) swizzling [0, 2]
  fschedule.inline %tile at 1 best_effort
  %mean = fschedule.match total (%row, %col) reducing [1]
  fschedule.gives %mean as mean (%row)
  fschedule.place %mean on (%row, %step, %lane) reducing [1, 2]
  %partial = fschedule.rfactor %mean reducing [2]
  %computed = fschedule.cache_before %mean
  fschedule.inline %partial
  fschedule.travel %tile by tma
  fschedule.ring %tile stages 4 specialized
  fschedule.place %tile on (%row, %step, %part) mma [0] tma [1, 2]
}

fuser.program serial {
} schedule {
}

// CHECK:      fuser.program everything {
// CHECK-NEXT: } schedule {
// CHECK-NEXT:   %row = fiter.axis ?
// CHECK-NEXT:   %col = fiter.axis ?
// CHECK-NEXT:   %step, %part = fiter.split %col by 4
// CHECK-NEXT:   %lane = fiter.parallelize %part lanes
// CHECK-NEXT:   %x = fschedule.match x (%row, %col) optional
// CHECK-NEXT:   %tile = fschedule.cache_after %x
// CHECK-NEXT:   fschedule.space %tile shared
// CHECK-NEXT:   fschedule.layout %tile as (%row, %step, %part) swizzling [0, 2]
// CHECK-NEXT:   fschedule.inline %tile at 1 best_effort
// CHECK-NEXT:   %mean = fschedule.match total (%row, %col) reducing [1]
// CHECK-NEXT:   fschedule.gives %mean as mean (%row)
// CHECK-NEXT:   fschedule.place %mean on (%row, %step, %lane) reducing [1, 2]
// CHECK-NEXT:   %partial = fschedule.rfactor %mean reducing [2]
// CHECK-NEXT:   %computed = fschedule.cache_before %mean
// CHECK-NEXT:   fschedule.inline %partial
// CHECK-NEXT:   fschedule.travel %tile by tma
// CHECK-NEXT:   fschedule.ring %tile stages 4 specialized
// CHECK-NEXT:   fschedule.place %tile on (%row, %step, %part) mma [0] tma [1, 2]
// CHECK-NEXT: }
// CHECK-NEXT: fuser.program serial {
// CHECK-NEXT: } schedule {
// CHECK-NEXT: }
