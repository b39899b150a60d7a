"""An in-memory store with a flat bucket's rules, and the errors that gcsfs raises."""

import io

import fsspec
from gcsfs.retry import HttpError


class Bucket(fsspec.AbstractFileSystem):
    """Objects appear whole, a folder is only a prefix of their names, and nothing is renamed.

    Attributes:
        fails: given each request's verb and path, whether the server answers 503.
    """

    protocol, cachable = "gs", False

    def __init__(self):
        super().__init__()
        self.objects, self.fails = {}, lambda verb, path: False

    def _request(self, verb, path):
        path = self._strip_protocol(path)
        if self.fails(verb, path):
            raise HttpError({"code": 503, "message": "Service Unavailable"})
        return path

    def under(self, prefix):
        return {name: data for name, data in self.objects.copy().items() if name.startswith(prefix)}

    def info(self, path, **kwargs):
        path = self._request("info", path)
        if path in self.objects:
            return {"name": path, "type": "file", "size": len(self.objects[path])}
        if self.under(f"{path}/"):
            return {"name": path, "type": "directory", "size": 0}
        raise FileNotFoundError(path)

    def exists(self, path, **kwargs):
        try:  # Unlike its base class, gcsfs lets other errors through.
            return bool(self.info(path))
        except FileNotFoundError:
            return False

    def ls(self, path, detail=True, **kwargs):
        path = self._request("list", path)
        names = {name[len(path) + 1 :].split("/")[0] for name in self.under(f"{path}/")}
        if not names:
            raise FileNotFoundError(path)
        # The placeholder of a folder is listed as that folder.
        children = [f"{path}/{name}".rstrip("/") for name in sorted(names)]
        return [self.info(child) for child in children] if detail else children

    def rm(self, path, recursive=False, maxdepth=None):
        path = self._strip_protocol(path)
        names = [*self.under(f"{path}/")] if recursive else [*self.objects.keys() & {path}]
        if not names:
            raise FileNotFoundError(path)
        for name in names:
            self._request("delete", name)
            del self.objects[name]

    def mv(self, *args, **kwargs):
        raise AssertionError("a flat bucket renames nothing")

    def _open(self, path, mode="rb", **kwargs):
        if mode == "rb":
            if self._request("read", path) not in self.objects:
                raise FileNotFoundError(path)
            return io.BytesIO(self.objects[path])
        assert mode == "wb", "an object cannot be appended to"
        return _Upload(self, path)


class _Upload(io.BytesIO):
    def __init__(self, bucket, path):
        super().__init__()
        self.bucket, self.path = bucket, path

    def __exit__(self, *error):
        self.bucket.objects[self.bucket._request("write", self.path)] = self.getvalue()
