"""Reference figures: the peers' times in microseconds, measured once and not by this run.

One H100 80GB HBM3, static shapes, the method of `bench.timing`: torch 2.11 (eager, Inductor, and
Inductor with max-autotune), nvFuser 0.2.36, and XLA through JAX 0.11.
"""

PEERS = ("eager", "inductor", "inductor_tuned", "nvfuser", "xla")

# XLA's figure sums profiled kernel times, so it lacks what an empty kernel reads between events.
_XLA_LAUNCH = 3.0

TIMES = {
    "bias_gelu": (260.4, 96.0, 91.7, 93.5, 114.8),
    "swiglu": (297.3, 173.0, 170.8, 177.2, 169.1),
    "swiglu_backward": (651.1, 293.9, 290.1, 423.6, 287.6),
    "adamw": (1407.0, 307.6, 303.7, 317.0, 303.5),
    "scale_shift_odd": (432.4, 127.2, 99.4, 131.8, 316.4),
    "row_sum": (114.9, 86.7, 86.4, 88.1, 84.8),
    "column_sum": (103.5, 95.8, 95.5, 95.1, 90.6),
    "squared_norm": (954.8, 152.1, 133.5, 109.9, 86.6),
    "bias_gelu_backward": (372.7, 182.1, 181.6, 149.4, 311.1),
    "layer_norm_768": (138.6, 65.7, 64.9, 83.9, 73.3),
    "layer_norm_5120": (153.1, 153.4, 114.5, 112.6, 114.3),
    "add_rms_norm": (1149.0, 179.4, 177.7, 182.9, 258.9),
    "softmax_64": (146.1, 88.3, 88.3, 111.1, 84.3),
    "softmax_4096": (213.5, 161.1, 135.7, 103.7, 91.2),
    "softmax_131072": (362.3, 311.4, 288.9, 300.4, 367.7),
    "masked_softmax": (775.8, 350.9, 277.5, 237.4, 184.0),
    "cross_entropy_50257": (1675.0, 326.4, 316.1, 644.8, 291.1),
    "cross_entropy_128256": (2216.0, 353.6, 324.7, 558.0, 352.0),
    "layer_norm_backward_1024": (224.4, 103.3, 94.1, 101.5, 156.0),
    "layer_norm_backward_4096": (319.6, 193.2, 161.0, 150.6, 302.3),
    "rms_norm_backward_8192": (2657.0, 278.3, 214.8, 146.3, 216.9),
    "instance_norm_backward": (396.6, 495.0, 202.6, 98.1, 66.1),
    "batch_norm_nchw": (223.1, 67.2, 77.6, 86.8, 75.8),
    "batch_norm_nhwc": (167.6, 77.2, 62.4, 230.6, 82.0),
    "group_norm_silu": (254.6, 98.6, 96.3, 288.4, 129.0),
    "rope": (1216.0, 117.4, 115.8, 121.7, 119.9),
    "qkv_cat": (260.7, 67.0, 66.5, 67.7, 68.2),
    "laplacian": (1573.0, 185.2, 184.5, 320.2, 187.7),
    "transpose_add": (632.7, 134.0, 128.6, 150.4, 133.6),
    "to_channels_last": (448.0, 96.9, 96.7, 111.9, 96.0),
    "decode_add_rms_norm": (35.2, 5.1, 4.6, 4.8, 3.7),
    "decode_softmax": (36.5, 17.0, 16.3, 23.1, 9.4),
}


def best_time(workload: str) -> float | None:
    if workload not in TIMES:
        return None
    *others, xla = TIMES[workload]
    return min(*others, xla + _XLA_LAUNCH)
