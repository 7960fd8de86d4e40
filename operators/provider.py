"""What Airflow finds through the `apache_airflow_provider` entry point."""

from typing import Any

from starloom import __version__


def info() -> dict[str, Any]:
    return {
        "package-name": "starloom",
        "name": "Starloom",
        "description": "Train, evaluate and publish models on Horovod workers.",
        "versions": [__version__],
        "task-decorators": [{"name": "horovod", "class-name": "starloom.operators.commands.horovod_task"}],
        "connection-types": [
            {
                "connection-type": "starloom",
                "hook-class-name": "starloom.operators.hook.StarloomHook",
                "hook-name": "Starloom",
                "ui-field-behaviour": {
                    "hidden-fields": ["login"],
                    "relabeling": {"password": "Token", "schema": "Scheme"},
                    "placeholders": {
                        "host": "starloom.example.com",
                        "schema": "https",
                        "extra": '{"space": "news"}',
                    },
                },
            }
        ],
    }
