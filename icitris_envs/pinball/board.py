"""The table's dimensions in board units, from the bottom left corner with y up."""

SIZE = 32.0
WALL_THICKNESS = 2.0
GAP = (11.2, 20.8)  # between the blocks; the paddles close it
RAMP_FOOT, RAMP_TOP = 7.0, 12.0
PADDLE_SPANS = ((GAP[0], SIZE / 2), (SIZE / 2, GAP[1]))
PADDLE_LOW, PADDLE_HIGH = 2.0, 6.0
BUMPER_CENTERS = ((11.0, 16.0), (16.0, 21.0), (21.0, 16.0), (11.0, 26.0), (21.0, 26.0))
BUMPER_RADIUS = 1.5
BALL_RADIUS = 1.0
# The bounds of the ball's center, in x and y.
BALL_LOW, BALL_HIGH = WALL_THICKNESS + BALL_RADIUS, SIZE - WALL_THICKNESS - BALL_RADIUS
