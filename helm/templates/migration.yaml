# A release whose catalog cannot be reached or brought up to date stops here, with the old servers running.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-migration
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      {{- include "starloom.pod" . | nindent 6 }}
      containers:
        - name: migration
          command: [starloom, server, migrate]
          {{- include "starloom.container" (list . .Values.server.image .Values.server.secret .Values.server.env) | nindent 10 }}
          resources: {{ toJson .Values.server.resources }}
