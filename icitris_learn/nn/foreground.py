"""Inference for frames in which one foreground object moves over a changing background.

Stored models depend on every constant in this module.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icitris_learn.nn.layers import MLP, BatchedLinear, Function
from icitris_learn.nn.linalg import get_block_mask
from icitris_learn.nn.transforms import Encoder, Transform

IMAGE_SIZE = 64
CLOSE_SAMPLES = 24
WIDE_SAMPLES = 36
WIDE_SPAN = 84
WINDOW_RADIUS = 16
RADIUS_LIMITS = (2.0, 10.0)
CLOSE_SPAN_IN_RADII = 4.6
SATURATION = 0
VALUE = 1
COLOR = slice(2, 4)


class ObjectCrops(NamedTuple):
    """B frames, in four channels: saturation, value and two of opposed colors.

    Attributes:
        background: (B, 4) the median of each channel. The views hold the differences from it.
        pose: (B, 4) the object's row and column, and the logarithms of its radius and mass.
        close: (B, 4, CLOSE_SAMPLES, CLOSE_SAMPLES), zoomed to fit the object.
        wide: (B, 4, WIDE_SAMPLES, WIDE_SAMPLES), centered on it.
    """

    background: Tensor
    pose: Tensor
    close: Tensor
    wide: Tensor


def extract_crops(images: Tensor) -> ObjectCrops:
    """`images` are (B, 3, H, W), from 0 to 1."""
    background, differences = _extract_channels(images)
    pose = _locate_foreground(_compute_salience(differences))[0]
    close, wide = (
        _resample(differences, *_compute_linear_weights(offsets, step).div(step).unbind(1))
        for offsets, step in (
            _create_grid(pose, *view, min_step=1.3) for view in _get_view_spans(pose)
        )
    )
    return ObjectCrops(background, pose, close, wide)


def compute_foreground_fraction(images: Tensor) -> Tensor:
    """(B,): the fraction of each image's squared salience that lies in the object's window."""
    salience = _compute_salience(_extract_channels(images)[1])
    return (salience * _locate_foreground(salience)[1]).square().sum((1, 2)) / (
        salience.square().sum((1, 2)) + 1e-12
    )


def render_crops(crops: ObjectCrops, size: tuple[int, int]) -> Tensor:
    """Return the (B, 3, *size) images of these crops."""
    canvas = crops.pose.new_zeros(len(crops.pose), 4, IMAGE_SIZE, IMAGE_SIZE)
    for image, view in zip(
        (crops.wide, crops.close), _get_view_spans(crops.pose)[::-1], strict=True
    ):
        rows, columns = _compute_linear_weights(
            *_create_grid(crops.pose, *view, min_step=0)
        ).mT.unbind(1)
        coverage = rows.sum(2)[:, None, :, None] * columns.sum(2)[:, None, None]
        canvas = canvas * (1 - coverage) + _resample(image, rows, columns)
    saturation, value, red, green = (canvas + crops.background[..., None, None]).unbind(1)
    hue = torch.stack([red, (3**0.5 * green - red) / 2, (-(3**0.5) * green - red) / 2], 1)
    low, high = hue.aminmax(dim=1, keepdim=True)
    images = value[:, None] * (1 - saturation[:, None] * (high - hue) / (high - low + 1e-3))
    return resize_images(images.clamp(0, 1), size)


def resize_images(images: Tensor, size: tuple[int, int]) -> Tensor:
    if images.shape[2:] == size:
        return images
    return F.interpolate(images, size, mode="bilinear", antialias=True)


def _extract_channels(images: Tensor) -> tuple[Tensor, Tensor]:
    """The background, and each pixel's differences from it."""
    images = resize_images(images, (IMAGE_SIZE, IMAGE_SIZE)).contiguous()
    (red, green, blue), value = images.unbind(1), images.amax(1)
    saturation = (value - images.amin(1)) / (value.abs() + 0.03)
    opposed = red - (green + blue) / 2, 3**0.5 / 2 * (green - blue)
    channels = torch.stack([saturation, value, *opposed], 1)
    background = channels[:, :, 4::8, 4::8].flatten(2).median(2).values
    return background, channels - background[..., None, None]


def _compute_salience(differences: Tensor) -> Tensor:
    """Saturation counts most, since light and shade hardly change it."""
    squares = differences.square()
    return torch.add(squares[:, SATURATION], squares[:, VALUE:].sum(1), alpha=0.25)


def _locate_foreground(salience: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pose, by mean shift from the most salient pixel, and the window around it."""
    pixels, peaks = _get_pixel_centers(IMAGE_SIZE, salience), salience.square()
    cells = _get_pixel_centers(IMAGE_SIZE // 4, salience)
    blur = (-((cells[:, None] - cells) / 2.1).square()).clamp(min=-30).exp()
    best = (blur @ F.avg_pool2d(peaks, 4) @ blur).flatten(1).argmax(1)
    center = 4 * torch.stack([best // len(cells), best % len(cells)], 1) + 2.0
    for _ in range(2):
        proximity = (-((pixels - center[..., None]) / WINDOW_RADIUS).pow(4)).clamp(min=-30).exp()
        window = proximity[:, 0, :, None] * proximity[:, 1, None]
        profiles = _compute_profiles(peaks * window)
        center = (profiles @ pixels + 1e-9 * center) / (profiles.sum(2) + 1e-9)
    floor = 0.25 * (salience * window).amax((1, 2), keepdim=True)
    profiles = _compute_profiles((salience - floor).relu() * window)
    mass = profiles[:, 0].sum(1) + 1e-3
    variance = (profiles * (pixels - center[..., None]).square()).sum((1, 2)) / mass
    log_radius = variance.clamp(RADIUS_LIMITS[0] ** 2, RADIUS_LIMITS[1] ** 2).log() / 2
    return torch.cat([center, log_radius[:, None], mass.log()[:, None]], 1), window


def _get_pixel_centers(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device) + 0.5


def _compute_profiles(weights: Tensor) -> Tensor:
    """(B, 2, IMAGE_SIZE): the sums of the rows, and of the columns."""
    return torch.stack([weights.sum(2), weights.sum(1)], 1)


def _get_view_spans(pose: Tensor) -> list[tuple[int, Tensor]]:
    """The samples along a side, and (B,) the pixels that they span: close, and then wide."""
    span = CLOSE_SPAN_IN_RADII * pose[:, 2].exp().clamp(*RADIUS_LIMITS)
    return [(CLOSE_SAMPLES, span), (WIDE_SAMPLES, torch.full_like(span, WIDE_SPAN))]


def _create_grid(
    pose: Tensor, samples: int, span: Tensor, min_step: float
) -> tuple[Tensor, Tensor]:
    """(B, 2, samples, IMAGE_SIZE) distances to pixels along each axis, and their step."""
    step = span[:, None, None, None] / samples
    positions = pose[:, :2, None, None] + step * (
        _get_pixel_centers(samples, pose)[:, None] - samples / 2
    )
    return positions - _get_pixel_centers(IMAGE_SIZE, pose), step.clamp(min=min_step)


def _compute_linear_weights(offsets: Tensor, step: Tensor) -> Tensor:
    return (1 - offsets.abs() / step).relu()


def _resample(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return rows[:, None] @ (images.flatten(1, 2) @ columns.mT).unflatten(1, images.shape[1:3])


FRAME_CHUNK_SIZE = 64


class View(NamedTuple):
    """A part of the crops, its number of values, and how many components it keeps.

    Each component is divided by its std to the `whitening_exponent`, with the std clipped at
    `min_std`. `gain` is their root mean square.
    """

    extract: Callable[[ObjectCrops], Tensor]
    value_count: int
    component_count: int
    whitening_exponent: float = 0.5
    gain: float = 1.0
    min_std: float = 0.02


def _downsample(image: Tensor) -> Tensor:
    return F.avg_pool2d(image, 2)


_CLOSE = CLOSE_SAMPLES**2
_WIDE = WIDE_SAMPLES**2
VIEWS = {
    "outline": View(lambda crops: crops.close[:, SATURATION], _CLOSE, 128),
    "shading": View(lambda crops: crops.close[:, VALUE], _CLOSE, 48),
    "place": View(lambda crops: crops.pose, 4, 4, whitening_exponent=1, gain=3, min_std=0.1),
    "light": View(lambda crops: (8 * crops.wide[:, VALUE]).tanh(), _WIDE, 96),
    "shadow": View(lambda crops: (8 * crops.wide[:, VALUE]).tanh().clamp(max=0), _WIDE, 48),
    "background": View(lambda crops: crops.background, 4, 4, whitening_exponent=1),
    "close colour": View(lambda crops: _downsample(crops.close[:, COLOR]), _CLOSE // 2, 16),
    "wide colour": View(lambda crops: _downsample(crops.wide[:, COLOR]), _WIDE // 2, 32),
    "wide tone": View(lambda crops: _downsample(crops.wide[:, :2]), _WIDE // 2, 64),
}
COMPONENT_COUNTS = [view.component_count for view in VIEWS.values()]


def get_view_columns(name: str) -> range:
    """Where a view's components lie among the outputs of `ObjectCropEncoder`."""
    start = sum(COMPONENT_COUNTS[: list(VIEWS).index(name)])
    return range(start, start + VIEWS[name].component_count)


class _Basis(nn.Module):
    mean: Tensor
    axes: Tensor
    gains: Tensor

    def __init__(self, view: View) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(view.value_count))
        self.register_buffer("axes", torch.eye(view.value_count, view.component_count))
        self.register_buffer("gains", torch.ones(view.component_count))

    def fit(self, rows: Tensor, view: View) -> None:
        self.mean.copy_(rows.mean(0))
        if view.component_count < view.value_count:
            padded = F.pad(
                rows - self.mean, (0, 0, 0, view.component_count)
            )  # there may be few rows
            self.axes.copy_(
                torch.svd_lowrank(padded, view.component_count + 20)[2][:, : view.component_count]
            )
        stds = self(rows).std(0).clamp(min=view.min_std)
        gains = stds**-view.whitening_exponent
        self.gains.copy_(view.gain * gains / (stds * gains).square().mean().sqrt())

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) @ self.axes * self.gains

    def inverse(self, components: Tensor) -> Tensor:
        return (components / self.gains) @ self.axes.T + self.mean


class ObjectCropEncoder(Encoder):
    """From flattened (H, W, 3) frames, with values within `limits`, to each view's components."""

    limits: Tensor

    def __init__(self, shape: list[int]) -> None:
        super().__init__(shape=shape)
        self.register_buffer("limits", torch.tensor([0.0, 1.0]))
        self.bases_by_name = {name: _Basis(view) for name, view in VIEWS.items()}
        self.bases = nn.ModuleDict(self.bases_by_name)

    @property
    def output_count(self) -> int:
        return sum(COMPONENT_COUNTS)

    def to_images(self, frames: Tensor) -> Tensor:
        low, high = self.limits
        return (frames.view(-1, *self.config["shape"]).permute(0, 3, 1, 2) - low) / (high - low)

    def extract_views(self, frames: Tensor) -> list[Tensor]:
        """(B, values) for each view. Few frames at a time stay in the processor's cache."""
        chunks = (extract_crops(self.to_images(part)) for part in frames.split(FRAME_CHUNK_SIZE))
        parts = [[view.extract(crops).flatten(1) for view in VIEWS.values()] for crops in chunks]
        return [torch.cat(rows) for rows in zip(*parts, strict=True)]

    def prepare_forward(self) -> Function:
        return lambda frames: torch.cat(
            [
                self.bases_by_name[name](rows)
                for name, rows in zip(VIEWS, self.extract_views(frames), strict=True)
            ],
            1,
        )

    def inverse(self, components: Tensor) -> Tensor:
        def decode_view(name: str) -> Tensor:
            return self.bases_by_name[name].inverse(components[:, get_view_columns(name)])

        def decode_close(name: str) -> Tensor:
            return decode_view(name).view(-1, 1, CLOSE_SAMPLES, CLOSE_SAMPLES)

        def decode_upsampled(name: str, size: int) -> Tensor:
            coarse = decode_view(name).view(-1, 2, size // 2, size // 2)
            return F.interpolate(coarse, size, mode="bilinear")

        close = (
            decode_close("outline"),
            decode_close("shading"),
            decode_upsampled("close colour", CLOSE_SAMPLES),
        )
        wide = (
            decode_upsampled("wide tone", WIDE_SAMPLES),
            decode_upsampled("wide colour", WIDE_SAMPLES),
        )
        crops = ObjectCrops(
            decode_view("background"), decode_view("place"), torch.cat(close, 1), torch.cat(wide, 1)
        )
        images = render_crops(crops, tuple(self.config["shape"][:2])).permute(0, 2, 3, 1)
        return torch.lerp(self.limits[0], self.limits[1], images.flatten(1))


BLOCK_SIZE = 6
MAX_BLOCK_NORM = 4.0
DECODER_HIDDEN_SIZE = 256
# The columns that each branch reads, and its hidden size. An object's size determines its depth
# only together with a coarse outline.
BRANCHES = (
    ([*get_view_columns("outline"), *get_view_columns("shading")], 192),
    (
        [
            *get_view_columns("place"),
            *get_view_columns("light"),
            *get_view_columns("shadow"),
            *get_view_columns("outline")[:32],
        ],
        192,
    ),
    (
        [
            *get_view_columns("background"),
            *get_view_columns("close colour"),
            *get_view_columns("wide colour"),
        ],
        64,
    ),
)


class MultiBranchEncoder(Transform):
    """From crop features to BLOCK_SIZE latents for each of K `blocks`, summed under `gates`."""

    gates: Tensor
    columns: Tensor

    def __init__(self, blocks: int) -> None:
        super().__init__(blocks=blocks)
        self.register_buffer("gates", torch.ones(len(BRANCHES), 1, blocks, 1))
        self.register_buffer(
            "columns", torch.tensor([c for columns, _ in BRANCHES for c in columns])
        )
        self.nets = nn.ModuleList(
            nn.Sequential(
                *(BatchedLinear(len(columns), hidden_size), nn.SiLU()),
                *(BatchedLinear(hidden_size, hidden_size, gain=1.5), nn.SiLU()),
                *(BatchedLinear(hidden_size, hidden_size, gain=1.5), nn.SiLU()),
                BatchedLinear(hidden_size, blocks * BLOCK_SIZE, gain=0.5),
            )
            for columns, hidden_size in BRANCHES
        )
        self.decoder = MLP(
            blocks * BLOCK_SIZE, DECODER_HIDDEN_SIZE, sum(COMPONENT_COUNTS), activation=F.relu
        )

    @property
    def output_count(self) -> int:
        return self.config["blocks"] * BLOCK_SIZE

    def compute_branch_outputs(
        self, crop_features: Tensor, noise: float = 0.0, generator: torch.Generator | None = None
    ) -> Tensor:
        """(branches, B, K, BLOCK_SIZE): what each branch adds to each block."""
        inputs = crop_features.index_select(1, self.columns)
        if noise:
            inputs = inputs.add(torch.randn_like(inputs, generator=generator), alpha=noise)
        parts = inputs.split([len(columns) for columns, _ in BRANCHES], 1)
        outputs = torch.stack([net(part) for net, part in zip(self.nets, parts, strict=True)])
        return outputs.unflatten(2, (-1, BLOCK_SIZE)) * self.gates

    def prepare_forward(self) -> Function:
        return lambda crop_features: sum_branches(
            self.compute_branch_outputs(crop_features)
        ).flatten(1)

    def inverse(self, outputs: Tensor) -> Tensor:
        return self.decoder(outputs)


def sum_branches(outputs: Tensor) -> Tensor:
    """(B, K, BLOCK_SIZE) latents. They are bounded, so that outliers cannot dominate."""
    sums = outputs.sum(0)
    return sums * (1 + sums.square().sum(2, keepdim=True) / MAX_BLOCK_NORM**2).rsqrt()


class BlockDenoiser(Transform):
    """A denoiser for each block, which sees that block alone. Its inverse is the identity."""

    members: Tensor

    def __init__(self, assignment: list[int]) -> None:
        super().__init__(assignment=assignment)
        self.register_buffer(
            "members", get_block_mask(torch.tensor(assignment, device="cpu"))[:, None]
        )
        self.nets = MLP(len(assignment), 48, len(assignment), len(self.members))

    @property
    def output_count(self) -> int:
        return len(self.config["assignment"])

    def prepare_pass(self) -> Function:
        nets, members = self.nets.prepare_forward(), self.members
        return lambda latents: latents + (nets(latents * members) * members).sum(0)

    def prepare_forward(self) -> Function:
        denoise = self.prepare_pass()
        return lambda latents: denoise(denoise(latents))

    def inverse(self, outputs: Tensor) -> Tensor:
        return outputs
