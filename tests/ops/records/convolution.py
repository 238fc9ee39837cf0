"""Records for the convolutions."""

import sdgraph as sd
from tests.ops.nn import loops
from tests.ops.record import Case, Record, floats

RECORDS = [
    Record(
        sd.nn.conv2d,
        loops.conv,
        [
            Case(floats(2, 5, 6, 4), floats(3, 2, 4, 7), floats(7), stride=(2, 1), padding="same"),
            Case(
                floats(2, 6, 5, 7),
                floats(2, 3, 3, 4),
                padding=((1, 0), (0, 2)),
                dilation=(2, 1),
                groups=2,
                data_format="NCHW",
            ),
        ],
    ),
    Record(
        sd.nn.depthwise_conv2d,
        loops.depthwise,
        [
            Case(floats(2, 5, 6, 4), floats(3, 3, 4, 2), floats(8), stride=2, padding="same"),
            Case(floats(2, 3, 4, 5), floats(2, 2, 3), dilation=(1, 2), data_format="NCHW"),
        ],
    ),
    Record(sd.nn.conv1d, loops.conv, [Case(floats(2, 7, 4), floats(3, 4, 5), padding=((2, 0),))]),
    Record(sd.nn.conv3d, loops.conv, [Case(floats(1, 3, 2, 4, 1), floats(2, 1, 3, 1, 2))]),
    Record(
        sd.nn.conv_transpose1d,
        loops.conv_transpose,
        [Case(floats(2, 5, 4), floats(2, 3, 4), stride=3, padding="same")],
    ),
    Record(
        sd.nn.conv_transpose2d,
        loops.conv_transpose,
        [
            Case(
                floats(1, 3, 5, 4),
                floats(3, 2, 3, 4),
                floats(6),
                stride=2,
                padding=(1, 0),
                output_padding=(1, 0),
                groups=2,
            )
        ],
    ),
    Record(
        sd.nn.conv_transpose3d,
        loops.conv_transpose,
        [Case(floats(1, 2, 1, 3, 1), floats(2, 2, 1, 3, 1), stride=(2, 1, 1))],
    ),
    Record(
        sd.nn.separable_conv2d,
        loops.separable,
        [Case(floats(1, 4, 5, 2), floats(3, 1, 2), floats(1, 1, 2, 3), floats(3), stride=2)],
    ),
]
