"""Keeping a predictor at the release that the server last wrote to the store."""

import threading
import time
from collections.abc import Callable

from starloom.serving.predictor import Predictor
from starloom.spec.release import Release
from starloom.storage.stores import Stores

_POLL_SECONDS = 0.1
_RETRY_SECONDS = 1.0


class Follower:
    """It needs only the store. While that is away, the predictor stays as it is."""

    def __init__(
        self,
        release: Release,
        stores: Stores,
        say: Callable[[str], None],
        pulse: Callable[[], None] = lambda: None,
    ) -> None:
        self._stores, self._say = stores, say
        self.predictor = Predictor(release, stores, pulse)
        say(f"Serving {release.model}.")
        #: Why it may be behind, and when it last knew that it was not.
        self.trouble: str | None = None
        self.confirmed = time.time()
        if release.url:
            threading.Thread(target=self._follow, args=(release.url,), name="follow", daemon=True).start()

    def _follow(self, url: str) -> None:
        known = b""
        while True:
            try:
                if (content := self._stores.at(url).read(url)) != known:
                    self._take(Release.model_validate_json(content))
                known, self.trouble, self.confirmed = content, None, time.time()
            except Exception as error:
                if self.trouble is None:
                    self._say(f"Staying with {self.predictor.release.model} for now: {error}")
                self.trouble = str(error)
            time.sleep(_RETRY_SECONDS if self.trouble else _POLL_SECONDS)

    def _take(self, release: Release) -> None:
        held = self.predictor.release
        if release.number > held.number:
            self.predictor.move_to(release)
            if release.model != held.model:
                self._say(f"Serving {release.model}.")
