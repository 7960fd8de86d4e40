{{- range $priority, $value := .Values.priorityClasses }}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ $.Release.Name }}-{{ $priority }}
value: {{ int $value }}
preemptionPolicy: Never
{{- end }}
