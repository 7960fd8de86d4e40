"""A folder in some store."""

import io

from starloom.storage.pinning import pin
from starloom.storage.stores import Stores


class Place:
    def __init__(self, root, access):
        self.root, self.access, self.stores = root, access, Stores(access)
        self.store = self.stores.at(f"{root}/")

    def put(self, name, content=b"x"):
        self.store.write(f"{self.root}/{name}", io.BytesIO(content))
        return f"{self.root}/{name}"

    def pinned(self, *patterns):
        files = pin([f"{self.root}/{pattern}" for pattern in patterns], self.stores.at).files
        return [file.url.removeprefix(f"{self.root}/") for file in files]
