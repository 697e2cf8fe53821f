{{- $health := dict "path" "/health" "port" "api" "scheme" (ternary "HTTP" "HTTPS" (empty .Values.tlsSecret)) -}}
{{- $resources := deepCopy .Values.resources -}}
{{- with .Values.kvm.resource }}{{ $resources = merge $resources (dict "limits" (dict . 1)) }}{{ end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "sandboxd.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "sandboxd.selector" . | nindent 6 }}
  updateStrategy:
    # One pod stops at a time, and the other nodes take its sandboxes.
    rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
  template:
    metadata:
      labels:
        {{- include "sandboxd.selector" . | nindent 8 }}
    spec:
      serviceAccountName: {{ .Release.Name | quote }}
      # On SIGTERM the daemon moves its sandboxes to other nodes, and serves requests meanwhile.
      terminationGracePeriodSeconds: {{ .Values.drainSeconds }}
      enableServiceLinks: false
      priorityClassName: {{ .Values.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux" "kubernetes.io/arch" "amd64") .Values.nodeSelector | toJson }}
      tolerations: {{ toJson .Values.tolerations }}
      initContainers:
        # Snapshots link to their template's disk, so the disk is kept on the node, where it outlasts the image.
        {{- range .Values.templates }}
        - name: {{ . | lower | replace "_" "-" | replace "." "-" | quote }}
          {{- include "sandboxd.image" $ | nindent 10 }}
          args: [template, import, {{ printf "/usr/share/sandboxd/%s.template" . | quote }}]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/sandboxd}
        {{- end }}
      containers:
        - name: sandboxd
          {{- include "sandboxd.image" . | nindent 10 }}
          args:
            - serve
            - {{ ternary "--listen=[::]:7070" "--listen=0.0.0.0:7070" .Values.ipv6 | quote }}
            - {{ ternary "--node-listen=[$(POD_IP)]:7071" "--node-listen=$(POD_IP):7071" .Values.ipv6 | quote }}
            - --node-name=$(NODE_NAME)
            - --cluster={{ .Release.Name }}
            - --lease={{ .Values.leaseSeconds }}
            - {{ print "--store=" (required "set store.url" .Values.store.url) | quote }}
            - --reserve-memory={{ int64 .Values.reserve.memory }}
            {{- /* A large number from a file of values would be printed with an exponent. */}}
            - --reserve-disk={{ ternary .Values.reserve.disk (int64 .Values.reserve.disk) (kindIs "string" .Values.reserve.disk) }}
            {{- if .Values.ingress.host }}
            - --port-domain={{ if .Values.ingress.tlsSecret }}https://{{ end }}{{ include "sandboxd.portDomain" . }}
            {{- end }}
            {{- with .Values.store.endpoint }}
            - {{ print "--store-endpoint=" . | quote }}
            {{- end }}
            {{- if .Values.volumes.claim }}
            - --volume-dir=/var/lib/sandboxd-volumes
            {{- end }}
            {{- if .Values.tlsSecret }}
            - --tls-cert=/etc/sandboxd/tls/tls.crt
            - --tls-key=/etc/sandboxd/tls/tls.key
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: AWS_REGION, value: {{ quote .Values.store.region }}}
          envFrom:
            - secretRef: {name: {{ quote .Values.secret }}}
          ports:
            - {name: api, containerPort: 7070}
            - {name: nodes, containerPort: 7071}
          startupProbe: {httpGet: {{ toJson $health }}, periodSeconds: 2, failureThreshold: 450}
          readinessProbe: {httpGet: {{ toJson $health }}, periodSeconds: 5, timeoutSeconds: 5}
          # A restart ends running sandboxes, so this probe fails only after minutes without an answer.
          livenessProbe: {httpGet: {{ toJson $health }}, periodSeconds: 30, timeoutSeconds: 20, failureThreshold: 6}
          resources: {{ toJson $resources }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- if .Values.kvm.resource }}
            allowPrivilegeEscalation: false
            # Linux requires SETFCAP of a process that maps root into a user namespace.
            capabilities: {drop: [ALL], add: [SETFCAP]}
            # The container runtime's profiles forbid the namespaces and mounts that each VM's jail needs.
            seccompProfile: {type: Unconfined}
            appArmorProfile: {type: Unconfined}
            {{- else }}
            privileged: true
            {{- end }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/sandboxd}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.volumes.claim }}
            - {name: volumes, mountPath: /var/lib/sandboxd-volumes}
            {{- end }}
            {{- if not .Values.kvm.resource }}
            - {name: kvm, mountPath: /dev/kvm}
            {{- end }}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /etc/sandboxd/tls, readOnly: true}
            {{- end }}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: state, hostPath: {path: {{ quote .Values.hostPath }}, type: DirectoryOrCreate}}
        - {name: tmp, emptyDir: {}}
        {{- with .Values.volumes.claim }}
        - {name: volumes, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- end }}
        {{- if not .Values.kvm.resource }}
        - {name: kvm, hostPath: {path: /dev/kvm, type: CharDevice}}
        {{- end }}
        {{- with .Values.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
