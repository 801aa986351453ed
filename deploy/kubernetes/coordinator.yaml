apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: fedstride-coordinator
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: fedstride-coordinator
spec:
  selector: {app.kubernetes.io/name: fedstride, app.kubernetes.io/component: coordinator}
  ports:
    - {name: workers, port: 7600, targetPort: workers}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fedstride-coordinator
spec:
  # One pod at a time, since a state folder has one coordinator.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: fedstride, app.kubernetes.io/component: coordinator}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fedstride, app.kubernetes.io/component: coordinator}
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
        - name: coordinator
          image: fedstride:local
          args: [serve]
          env:
            # A subfolder: fedstride makes its state folder private, and the volume's top is root's.
            - {name: FEDSTRIDE_STATE, value: /state/federation}
            - {name: FEDSTRIDE_LISTEN, value: "0.0.0.0:7600"}
            - {name: FEDSTRIDE_ADVERTISE, value: "fedstride-coordinator:7600"}
            - {name: FEDSTRIDE_HEALTH, value: "0.0.0.0:7601"}
            - {name: FEDSTRIDE_THREADS, value: "1"}
          ports:
            - {name: workers, containerPort: 7600}
            - {name: health, containerPort: 7601}
          startupProbe:
            grpc: {port: 7601}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            grpc: {port: 7601}
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 7601}
            timeoutSeconds: 5
            failureThreshold: 6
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
      volumes:
        - name: state
          persistentVolumeClaim: {claimName: fedstride-coordinator}
        - name: tmp
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
