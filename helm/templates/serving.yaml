{{- range $key, $serving := .Values.serving }}
{{- $component := printf "serve-%s" $key }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $.Release.Name }}-{{ $component }}
spec:
  replicas: {{ dig "replicas" 2 $serving }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {{- include "starloom.selector" (list $ $component) | nindent 6 }}
  template:
    metadata:
      labels: {{- include "starloom.selector" (list $ $component) | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      {{- include "starloom.pod" $ | nindent 6 }}
      {{- include "starloom.spread" (list $ $component) | nindent 6 }}
      containers:
        - name: serve
          command: [starloom, serve, {{ quote $serving.model }}, --host, 0.0.0.0, --port, "8500"]
          {{- $env := dict "STARLOOM_URL" (printf "http://%s-server:8585" $.Release.Name) "STARLOOM_SPACE" (dig "space" "" $serving) }}
          {{- include "starloom.container" (list $ (default $.Values.workers.cpu.image $serving.image) $serving.secret $env) | nindent 10 }}
          resources: {{ dig "resources" (dict "requests" (dict "cpu" "1" "memory" "2Gi")) $serving | toJson }}
          ports:
            - {name: http, containerPort: 8500}
          # It answers only once the model is loaded.
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, failureThreshold: 900}
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
          lifecycle:
            preStop: {sleep: {seconds: 2}}
---
{{ include "starloom.service" (list $ $component 8500) }}
{{- end }}
