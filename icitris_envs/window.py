"""A pygame window that shows an image beside a text panel."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")  # pygame prints a banner otherwise
import pygame

_IMAGE_SIZE = 512
_PANEL_WIDTH, _MARGIN, _KEY_WIDTH, _NOTE_LEFT = 400, 20, 100, 215
_BACKGROUND_COLOR = "#1c1e24"
_TEXT_COLOR = "#dcdee4"
_KEY_COLOR = "#8ab4f8"
_ACTIVE_COLOR = "#ffb454"


class PanelRow(NamedTuple):
    """A row of the panel: a key, its action and a note."""

    key: str = ""
    label: str = ""
    note: str = ""
    is_active: bool = False


class Window:
    """Opens on construction, and resizes to fit its content."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._clock = pygame.time.Clock()
        self._open_display()

    @property
    def is_visible(self) -> bool:
        """Whether there is a display. Without one, SDL silently renders offscreen."""
        return pygame.display.get_driver() not in ("dummy", "offscreen")

    def show(self, frame: np.ndarray, fps: float, rows: Sequence[PanelRow] = ()) -> None:
        """Draw the (H, W, 3) `frame` and the panel's `rows`, at most `fps` times per second."""
        if not pygame.display.get_init():  # pygame has one display, which another window closed
            self._open_display()
        zoom = max(1, _IMAGE_SIZE // max(frame.shape[:2]))
        image = pygame.transform.scale_by(pygame.surfarray.make_surface(frame.swapaxes(0, 1)), zoom)
        width, height = image.size
        spacing = self._font.get_linesize() + 4
        size = image.size
        if rows:
            size = width + _PANEL_WIDTH, max(height, 2 * _MARGIN + spacing * len(rows))
        screen = pygame.display.get_surface()
        if screen is None or screen.size != size:
            screen = pygame.display.set_mode(size)
        screen.fill(_BACKGROUND_COLOR)
        screen.blit(image, (0, 0))
        for row_index, row in enumerate(rows):
            columns = (
                (row.key, 0, _KEY_COLOR),
                (row.label, _KEY_WIDTH, _TEXT_COLOR),
                (row.note, _NOTE_LEFT, _TEXT_COLOR),
            )
            for text, left, color in columns:
                text_surface = self._font.render(
                    text, True, _ACTIVE_COLOR if row.is_active else color
                )
                screen.blit(text_surface, (width + _MARGIN + left, _MARGIN + row_index * spacing))
        pygame.event.pump()
        pygame.display.flip()
        self._clock.tick(fps)

    def poll_key_events(self) -> list[tuple[str, bool]]:
        """Return (key name, is down) for each pending event. Closing the window gives `escape`."""
        keys = []
        for event in pygame.event.get():
            if event.type == pygame.QUIT:
                keys.append(("escape", True))
            elif event.type in (pygame.KEYDOWN, pygame.KEYUP):
                keys.append((pygame.key.name(event.key), event.type == pygame.KEYDOWN))
        return keys

    def close(self) -> None:
        pygame.display.quit()

    def _open_display(self) -> None:
        pygame.display.init()
        pygame.font.init()
        pygame.display.set_caption(self._title)
        self._font = pygame.font.Font(None, 22)
