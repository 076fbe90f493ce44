"""A value that two results need is worked out by one kernel."""

from fusermlir.runtime import load


def test_the_gradient_of_a_loss_and_its_bias_sum_share_a_kernel():
    program = load(
        """fuser.program p {
          %logits = ftensor.input 0 : f32[4096, 30528]
          %shifts = ftensor.input 1 : f32[4096, 1]
          %slopes = ftensor.input 2 : f32[4096, 1]
          %labels = ftensor.input 3 : i64[4096, 1]
          %zero = ftensor.constant 0.0 : f32[]
          %zeros = ftensor.broadcast %zero axes [] : f32[4096, 30528]
          %picked = ftensor.scatter %slopes into %zeros axes [0, -1] indices (%labels)
            : f32[4096, 30528]
          %logs = ftensor.map sub(%logits, %shifts) : f32[4096, 30528]
          %chances = ftensor.map exp(%logs) : f32[4096, 30528]
          %spread = ftensor.map mul(%chances, %slopes) : f32[4096, 30528]
          %gradient = ftensor.map sub(%picked, %spread) : f32[4096, 30528]
          %of_bias = ftensor.reduce sum(%gradient) axes [0] : f32[30528]
          ftensor.output %gradient
          ftensor.output %of_bias
        }""",
        target="sm_90",
    )
    first, *others = program.kernels
    assert "expf(" in first.cuda and first.scheduler == "reduction"
    assert not any("expf(" in kernel.cuda for kernel in others)
