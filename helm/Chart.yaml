apiVersion: v2
name: starloom
description: Starloom's server, which runs training jobs on this cluster, and its model servers.
version: 0.4.0
appVersion: 0.4.0
kubeVersion: ">=1.30.0-0"
