{{- $name := printf "%s-server" .Release.Name }}
{{- $server := .Values.server }}
{{- $identity := dict "namespace" .Release.Namespace "name" $name "role" (printf "%s-space" .Release.Name) }}
{{- $classes := dict "high" (printf "%s-high" .Release.Name) "low" (printf "%s-low" .Release.Name) }}
{{- $profile := merge (dict "install" .Release.Name "identity" $identity "priority_classes" $classes) .Values.workers | toYaml }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-profile
data:
  profile.yaml: | {{- $profile | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  replicas: {{ $server.replicas }}
  selector:
    matchLabels: {{- include "starloom.selector" (list . "server") | nindent 6 }}
  template:
    metadata:
      labels: {{- include "starloom.selector" (list . "server") | nindent 8 }}
      annotations:
        starloom/profile: {{ sha256sum $profile }}
    spec:
      serviceAccountName: {{ $name }}
      priorityClassName: {{ $classes.high }}
      {{- include "starloom.pod" . | nindent 6 }}
      {{- include "starloom.spread" (list . "server") | nindent 6 }}
      containers:
        - name: server
          command: [starloom, server, run, --host, 0.0.0.0, --port, "8585"]
          {{- $env := merge (dict "STARLOOM_SITE_PROFILE" "/etc/starloom/profile.yaml") $server.env }}
          {{- include "starloom.container" (list . $server.image $server.secret $env) | nindent 10 }}
          resources: {{ toJson $server.resources }}
          ports:
            - {name: http, containerPort: 8585}
          startupProbe: {httpGet: {path: /alive, port: http}, periodSeconds: 1, failureThreshold: 300}
          readinessProbe: {httpGet: {path: /alive, port: http}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /alive, port: http}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
          lifecycle:
            # The Service goes on sending it requests for a moment.
            preStop: {sleep: {seconds: 2}}
---
{{ include "starloom.service" (list . "server" 8585) }}
