{{/* The labels that select one component's pods. Takes the root and the component's name. */}}
{{- define "starloom.selector" -}}
app.kubernetes.io/name: starloom
app.kubernetes.io/instance: {{ (first .).Release.Name }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* What the specs of all the chart's pods share. */}}
{{- define "starloom.pod" -}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 50000
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets:
{{- range .Values.pods.imagePullSecrets }}
  - name: {{ quote . }}
{{- end }}
nodeSelector: {{ toJson .Values.pods.nodeSelector }}
tolerations: {{ toJson .Values.pods.tolerations }}
volumes:
  - {name: scratch, emptyDir: {}}
  - {name: profile, configMap: {name: {{ .Release.Name }}-profile, optional: true}}
{{- range .Values.pods.volumes }}
  - {{ toJson . }}
{{- end }}
{{- end }}

{{/* What their containers share. Takes the root, an image, a Secret's name and further variables. */}}
{{- define "starloom.container" -}}
{{- $root := index . 0 -}}
image: {{ index . 1 | quote }}
imagePullPolicy: {{ $root.Values.pods.imagePullPolicy }}
envFrom:
  - secretRef: {name: {{ index . 2 | quote }}}
env:
{{- range $name, $value := merge (dict "STARLOOM_HOME" "/scratch/home" "TMPDIR" "/scratch") (index . 3) }}
  - {name: {{ quote $name }}, value: {{ quote $value }}}
{{- end }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: scratch, mountPath: /scratch}
  - {name: profile, mountPath: /etc/starloom, readOnly: true}
{{- range $root.Values.pods.volumeMounts }}
  - {{ toJson . }}
{{- end }}
{{- end }}

{{/* A Service for a component, and a budget that has a drain take its replicas one at a time. */}}
{{- define "starloom.service" -}}
{{- $selector := include "starloom.selector" (slice . 0 2) -}}
{{- $name := printf "%s-%s" (index . 0).Release.Name (index . 1) -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
spec:
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: http, port: {{ index . 2 }}, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $selector | nindent 6 }}
{{- end }}

{{/* Keeps a component's replicas on different nodes where it can. */}}
{{- define "starloom.spread" -}}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "starloom.selector" . | nindent 8 }}
{{- end }}
