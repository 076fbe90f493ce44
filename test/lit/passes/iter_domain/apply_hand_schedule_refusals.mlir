// RUN: fuser-opt %s -p fuser-pipeline --split-input-file --verify-diagnostics

fuser.program bad {
  %x = ftensor.input 0 : f32[6, 100]
  %square = ftensor.map mul(%x, %x) : f32[6, 100]
  %total = ftensor.reduce sum(%square) axes [1] : f32[6]
  ftensor.output %total
} schedule {
  %row = fiter.axis ?
  %col = fiter.axis ?
  // expected-error @below {{no generated kernel computes or reads a tensor named squre}}
  %y = fschedule.match squre (%row, %col)
}

// -----

fuser.program bad {
  %x = ftensor.input 0 : f32[6, 100]
  %square = ftensor.map mul(%x, %x) : f32[6, 100]
  %total = ftensor.reduce sum(%square) axes [1] : f32[6]
  ftensor.output %total
} schedule {
  %row = fiter.axis ?
  %col = fiter.axis ?
  // expected-error @below {{square has rank 2, but its roots give it rank 1}}
  %square = fschedule.match square (%row)
}

// -----

fuser.program bad {
  %x = ftensor.input 0 : f32[6, 100]
  %square = ftensor.map mul(%x, %x) : f32[6, 100]
  %total = ftensor.reduce sum(%square) axes [1] : f32[6]
  ftensor.output %total
} schedule {
  %row = fiter.axis ?
  %col = fiter.axis ?
  // expected-error @below {{it needs a root for each of the 2 axes of its input}}
  %total = fschedule.match total (%row)
}

// -----

fuser.program bad {
  %x = ftensor.input 0 : f32[6, 100]
  %square = ftensor.map mul(%x, %x) : f32[6, 100]
  %total = ftensor.reduce sum(%square) axes [1] : f32[6]
  ftensor.output %total
} schedule {
  %row = fiter.axis ?
  %col = fiter.axis ?
  // expected-error @below {{total, axis 0: it mixes axes that are reduced with others}}
  %total = fschedule.match total (%row, %col) reducing [0]
}

// -----

fuser.program bad {
  %x = ftensor.input 0 : f32[6, 100]
  %square = ftensor.map mul(%x, %x) : f32[6, 100]
  %total = ftensor.reduce sum(%square) axes [1] : f32[6]
  ftensor.output %total
} schedule {
  %row = fiter.axis ?
  %col = fiter.axis ?
  %square = fschedule.match square (%row, %col)
  // expected-error @below {{its tensor is matched twice}}
  %again = fschedule.match square (%row, %col)
}

// -----

fuser.program bad {
  %x = ftensor.input 0 : f32[6, 100]
  %square = ftensor.map mul(%x, %x) : f32[6, 100]
  %total = ftensor.reduce sum(%square) axes [1] : f32[6]
  ftensor.output %total
} schedule {
  %row = fiter.axis ?
  %col = fiter.axis ?
  %square = fschedule.match square (%row, %col)
  // expected-error @below {{its loop axes do not meet each of its elements once}}
  fschedule.place %square on (%row)
}

// -----

fuser.program bad {
  %x = ftensor.input 0 : f32[6, 100]
  %square = ftensor.map mul(%x, %x) : f32[6, 100]
  %total = ftensor.reduce sum(%square) axes [1] : f32[6]
  ftensor.output %total
} schedule {
  %row = fiter.axis ?
  %col = fiter.axis ?
  %square = fschedule.match square (%row, %col)
  %step, %part = fiter.split %col by 32
  // expected-error @below {{its loop axes do not meet each of its elements once}}
  fschedule.place %square on (%row, %step)
}

// -----

fuser.program bad {
  %x = ftensor.input 0 : f32[6, 100]
  %square = ftensor.map mul(%x, %x) : f32[6, 100]
  %total = ftensor.reduce sum(%square) axes [1] : f32[6]
  ftensor.output %total
} schedule {
  %row = fiter.axis ?
  %col = fiter.axis ?
  %square = fschedule.match square (%row, %col)
  %step, %part = fiter.split %col by 32
  // expected-error @below {{its loop axes do not meet each of its elements once}}
  fschedule.place %square on (%row, %col, %step, %part)
}

// -----

fuser.program bad {
  %x = ftensor.input 0 : f32[6, 100]
  %square = ftensor.map mul(%x, %x) : f32[6, 100]
  %total = ftensor.reduce sum(%square) axes [1] : f32[6]
  ftensor.output %total
} schedule {
  %row = fiter.axis ?
  %col = fiter.axis ?
  %square = fschedule.match square (%row, %col)
  // expected-error @below {{square, axis 1: it is no reduction}}
  fschedule.place %square on (%row, %col) reducing [1]
}

// -----

fuser.program bad {
  %x = ftensor.input 0 : f32[6, 100]
  %square = ftensor.map mul(%x, %x) : f32[6, 100]
  %total = ftensor.reduce sum(%square) axes [1] : f32[6]
  ftensor.output %total
} schedule {
  %row = fiter.axis ?
  %col = fiter.axis ?
  %total = fschedule.match total (%row, %col) reducing [1]
  %step, %part = fiter.split %col by 32
  // expected-error @below {{its loop axes do not meet each of its elements once}}
  fschedule.place %total on (%row, %step) reducing [1]
}

// -----

fuser.program bad {
  %x = ftensor.input 0 : f32[6, 100]
  %square = ftensor.map mul(%x, %x) : f32[6, 100]
  %total = ftensor.reduce sum(%square) axes [1] : f32[6]
  ftensor.output %total
} schedule {
  %row = fiter.axis ?
  %col = fiter.axis ?
  %total = fschedule.match total (%row, %col) reducing [1]
  // expected-error @below {{rfactor takes axes that it reduces}}
  %partial = fschedule.rfactor %total reducing [0]
}

// -----

fuser.program bad {
  %x = ftensor.input 0 : f32[6, 100]
  %square = ftensor.map mul(%x, %x) : f32[6, 100]
  %total = ftensor.reduce sum(%square) axes [1] : f32[6]
  ftensor.output %total
} schedule {
  %row = fiter.axis ?
  %col = fiter.axis ?
  %square = fschedule.match square (%row, %col)
  // expected-error @below {{partial: it is no reduction}}
  %partial = fschedule.rfactor %square
}

// -----

// The total would add up each partial sum once for each step.
fuser.program bad {
  %x = ftensor.input 0 : f32[6, 100]
  %square = ftensor.map mul(%x, %x) : f32[6, 100]
  %total = ftensor.reduce sum(%square) axes [1] : f32[6]
  ftensor.output %total
} schedule {
  %row = fiter.axis ?
  %col = fiter.axis ?
  %total = fschedule.match total (%row, %col) reducing [1]
  %step, %part = fiter.split %col by 32
  fschedule.place %total on (%row, %step, %part) reducing [1, 2]
  %partial = fschedule.rfactor %total reducing [1]
  // expected-error @below {{its loop axes do not meet each of its elements once}}
  fschedule.place %total on (%row, %step, %part) reducing [1, 2]
}

// -----

fuser.program bad {
  %x = ftensor.input 0 : f32[6, 100]
  %square = ftensor.map mul(%x, %x) : f32[6, 100]
  %total = ftensor.reduce sum(%square) axes [1] : f32[6]
  ftensor.output %total
} schedule {
  %row = fiter.axis ?
  %col = fiter.axis ?
  // expected-error @below {{x: no generated kernel computes it}}
  %x = fschedule.match x (%row, %col)
  fschedule.place %x on (%col, %row)
}

// -----

fuser.program bad {
  %x = ftensor.input 0 : f32[6, 100]
  %square = ftensor.map mul(%x, %x) : f32[6, 100]
  %total = ftensor.reduce sum(%square) axes [1] : f32[6]
  ftensor.output %total
} schedule {
  %row = fiter.axis ?
  %col = fiter.axis ?
  // expected-error @below {{no generated kernel computes it}}
  %x = fschedule.match x (%row, %col)
  %early = fschedule.cache_before %x
}

// -----

fuser.program bad {
  %x = ftensor.input 0 : f32[6, 100]
  %square = ftensor.map mul(%x, %x) : f32[6, 100]
  %total = ftensor.reduce sum(%square) axes [1] : f32[6]
  ftensor.output %total
} schedule {
  %row = fiter.axis ?
  %col = fiter.axis ?
  %square = fschedule.match square (%row, %col)
  // expected-error @below {{square, axis 0: cannot inline}}
  fschedule.place %square on (%col, %row)
  fschedule.inline %square at 2
}
