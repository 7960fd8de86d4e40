"""Requests to Kubernetes, as plain JSON. The client's own models cost many times as much to build."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import urllib3
from kubernetes import client, config

from starloom.errors import ConflictError, ForbiddenError, NotFoundError, SpecError, UnavailableError

Object = dict[str, Any]

_GROUPS = {
    "jobs": "apis/batch/v1",
    "networkpolicies": "apis/networking.k8s.io/v1",
    "rolebindings": "apis/rbac.authorization.k8s.io/v1",
}
_REFUSALS = {400: SpecError, 403: ForbiddenError, 404: NotFoundError, 409: ConflictError, 422: SpecError}
_CONNECT_SECONDS, _ANSWER_SECONDS, _WATCH_SECONDS = 3, 30, 60
_PAGE = 500


class ExpiredError(UnavailableError):
    """Kubernetes no longer has the changes since that version."""


class Api:
    def __init__(self, configuration: client.Configuration) -> None:
        configuration.retries, configuration.connection_pool_maxsize = 0, 32
        self._client = client.ApiClient(configuration)

    @classmethod
    def connect(cls) -> Self:
        """By `$KUBECONFIG` or, in a pod, as its service account."""
        configuration = client.Configuration()
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
                config.load_incluster_config(configuration)
            else:
                config.load_kube_config(os.environ.get("KUBECONFIG"), client_configuration=configuration)
        except config.ConfigException as error:
            raise SpecError(f"There is no way to reach Kubernetes: {error}") from None
        return cls(configuration)

    def call(
        self,
        method: str,
        kind: str,
        namespace: str = "",
        name: str = "",
        body: Object | None = None,
        **query: object,
    ) -> Object:
        with self._request(method, kind, namespace, name, body, query, _ANSWER_SECONDS) as answer:
            return dict(json.loads(answer.read()))

    def create(self, kind: str, namespace: str, body: Object) -> Object | None:
        """None if it is there already."""
        with suppress(ConflictError):
            return self.call("POST", kind, namespace, body=body)
        return None

    def delete(self, kind: str, namespace: str, name: str = "", **query: object) -> None:
        with suppress(NotFoundError):
            self.call("DELETE", kind, namespace, name, None, propagationPolicy="Background", **query)

    def list(self, kind: str, **query: object) -> Iterator[Object]:
        """In pages, from every namespace."""
        while True:
            yield (page := self.call("GET", kind, "", "", None, limit=_PAGE, **query))
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    @contextmanager
    def watch(self, kind: str, version: str, **query: object) -> Iterator[Iterator[Object]]:
        """The changes after a version, for a minute, so that a dead connection is soon noticed."""
        query |= {"watch": True, "resourceVersion": version, "allowWatchBookmarks": True}
        query["timeoutSeconds"] = _WATCH_SECONDS
        with self._request("GET", kind, "", "", None, query, _WATCH_SECONDS + 10) as answer:
            yield map(_event, answer)

    @contextmanager
    def _request(
        self,
        method: str,
        kind: str,
        namespace: str,
        name: str,
        body: Object | None,
        query: Object,
        seconds: int,
    ) -> Iterator[Any]:
        path = [_GROUPS.get(kind, "api/v1"), namespace and f"namespaces/{namespace}", kind, name]
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = self._client.param_serialize(
            method,
            "/" + "/".join(filter(None, path)),
            query_params=list(query.items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        try:
            with self._client.call_api(
                *request, _request_timeout=(_CONNECT_SECONDS, seconds)
            ).response as answer:
                if answer.status >= 300:
                    raise _refusal(answer.status, answer.read())
                yield answer
        except (urllib3.exceptions.HTTPError, client.ApiException) as error:
            raise UnavailableError(f"Kubernetes does not answer: {error}") from None


def _event(line: bytes) -> Object:
    if (event := json.loads(line))["type"] == "ERROR":
        raise _refusal(event["object"]["code"], json.dumps(event["object"]).encode())
    return dict(event)


def _refusal(status: int, body: bytes) -> Exception:
    message = f"status {status}"
    with suppress(ValueError, KeyError):  # a proxy may have answered
        message = json.loads(body)["message"]
    # 504 is for a version that is too new, as after the cluster was restored from a backup.
    kind = ExpiredError if status in (410, 504) else _REFUSALS.get(status, UnavailableError)
    return kind(f"Kubernetes refused: {message}")
