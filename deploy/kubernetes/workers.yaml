# A StatefulSet, since each worker keeps its key and its anchor on a volume of its own.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fedstride-site
spec:
  replicas: 4
  serviceName: fedstride-site # no such Service is needed: workers only dial out
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: fedstride, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fedstride, app.kubernetes.io/component: worker}
    spec:
      shareProcessNamespace: true # so that an init reaps a killed job's DataLoader processes
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # or each mount would open the keys to the group
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: fedstride:local
          args: [worker, --stay, --invite, /invitation/invitation]
          env:
            - {name: FEDSTRIDE_STATE, value: /state/worker}
            - {name: FEDSTRIDE_TASK, value: "fedstride.tasks.digits:Digits"}
            - {name: FEDSTRIDE_THREADS, value: "1"}
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            # Of the Secret, the container sees only the key that bears its pod's name.
            - name: invitations
              mountPath: /invitation/invitation
              subPathExpr: $(POD_NAME)
              readOnly: true
      volumes:
        - name: invitations
          secret: {secretName: fedstride-invitations, defaultMode: 288} # 0440
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 5Gi}
