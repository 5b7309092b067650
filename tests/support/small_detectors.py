"""Small trainable detectors as a user might write them, one for each output layout."""

import io
from functools import cache

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from testkit.artifact_cache import get_or_create_artifact

WIDTH, HEIGHT, STRIDE = 192, 96, 8
CLASS_NAMES = ["crack", "void"]


def draw_bscan(rng, label):
    """Return a noisy image with a red or blue echo, or none for label -1, and the echo's box."""
    image = rng.integers(0, 30, (HEIGHT, WIDTH, 3), np.uint8)
    image[88:90, :, 1] = 200
    left, top, width, height = rng.integers((2, 2, 12, 12), (168, 62, 22, 22))
    if label >= 0:
        image[top : top + height, left : left + width, 2 * label] = rng.integers(170, 256)
    return image, (left, top, left + width, top + height)


def draw_bscans(count, seed):
    rng = np.random.default_rng(seed)
    return [draw_bscan(rng, index % 3 - 1)[0] for index in range(count)]


def convert_images(images):
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 255


def create_block(inputs, outputs, stride, activation):
    convolution = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class GridDetector(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.body, self.head = nn.Sequential(*layers), nn.Conv2d(24, 4 + len(CLASS_NAMES), 1)
        nn.init.constant_(self.head.bias[4:], -6)
        rows, columns = torch.meshgrid(
            torch.arange(HEIGHT // STRIDE), torch.arange(WIDTH // STRIDE), indexing="ij"
        )
        self.register_buffer(
            "centres", (torch.stack([columns, rows], 2).view(-1, 2) + 0.5) * STRIDE
        )

    def predict_cells(self, images):
        """Return corners [N, K, 4] and class logits [N, K, classes]."""
        raw = self.head(self.body(images))
        raw = raw.view(images.shape[0], raw.shape[1], -1).transpose(1, 2)
        centres = self.centres + raw[..., :2] * STRIDE
        half_sizes = STRIDE * (1 + raw[..., 2:4] / 2)
        return torch.cat([centres - half_sizes, centres + half_sizes], 2), raw[..., 4:]


class YoloDetector(GridDetector):
    def __init__(self, version=8):
        widths = [(3, 12, 2), (12, 16, 2), (16, 24, 2), (24, 24, 1)]
        super().__init__(*(create_block(*width, nn.SiLU) for width in widths))
        self.version = version

    def forward(self, images):
        corners, logits = self.predict_cells(images)
        boxes = [(corners[..., :2] + corners[..., 2:]) / 2, corners[..., 2:] - corners[..., :2]]
        if self.version == 8:
            return torch.cat([*boxes, logits.sigmoid()], 2).transpose(1, 2)
        objectness = logits.amax(2, keepdim=True).sigmoid()
        return torch.cat([*boxes, objectness, logits.softmax(2)], 2), [logits]


class RowDetector(GridDetector):
    def __init__(self):
        stem = nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.MaxPool2d(2)
        super().__init__(*stem, *(create_block(width, 24, 1, nn.ReLU) for width in (16, 24)))

    def forward(self, images):
        corners, logits = self.predict_cells(images)
        scores, labels = logits.sigmoid().max(2, keepdim=True)
        rows = torch.cat([corners, scores, labels.float()], 2)
        return rows.gather(1, scores.topk(20, 1).indices.expand(-1, -1, 6))


class CornerDetector(GridDetector):
    def __init__(self):
        super().__init__(
            create_block(3, 12, 2, nn.LeakyReLU),
            create_block(12, 24, 2, nn.Hardswish),
            create_block(24, 24, 2, nn.LeakyReLU),
            create_block(24, 24, 1, nn.LeakyReLU),
        )

    def forward(self, images):
        corners, logits = self.predict_cells(images)
        return corners, logits.sigmoid()

    def predict_cells(self, images):
        return super().predict_cells((images - 0.1) / 0.25)


def compute_loss(detector, rng):
    labels = rng.integers(-1, 2, 12)
    images, boxes = zip(*(draw_bscan(rng, label) for label in labels), strict=True)
    boxes, labels = torch.tensor(boxes).float()[:, None], torch.from_numpy(labels)[:, None]
    corners, logits = detector.predict_cells(convert_images(images))
    distances = (detector.centres - (boxes[..., :2] + boxes[..., 2:]) / 2).abs().amax(2)
    is_near = (distances <= STRIDE) & (labels >= 0)
    expected = is_near[..., None] & (labels[..., None] == torch.arange(len(CLASS_NAMES)))
    weights = (distances <= STRIDE / 2) | (distances > STRIDE) | (labels < 0)
    score_loss = functional.binary_cross_entropy_with_logits(
        logits, expected.float(), weights[..., None].float()
    )
    return 400 * score_loss + (corners - boxes).abs()[is_near].mean() / 2


@cache
def train_detector(detector_class, step_count=120):
    """Return a trained detector in evaluation mode. Each class is trained once per test run."""
    key, detector = (detector_class.__name__, step_count), detector_class()
    weights = get_or_create_artifact(key, lambda: _train_weights(detector_class, step_count))
    detector.load_state_dict(torch.load(io.BytesIO(weights)))
    return detector.eval()


def _train_weights(detector_class, step_count):
    torch.manual_seed(0)
    detector, rng = detector_class(), np.random.default_rng(0)
    optimiser = torch.optim.Adam(detector.parameters(), betas=(0.9, 0.9))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.04, total_steps=step_count)
    for _ in range(step_count):
        optimiser.zero_grad()
        compute_loss(detector, rng).backward()
        optimiser.step()
        schedule.step()
    buffer = io.BytesIO()
    torch.save(detector.state_dict(), buffer)
    return buffer.getvalue()
