# Holds the coordinator's volume once its Job has ended, for `kubectl exec`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fedstride-results
spec:
  replicas: 0
  selector:
    matchLabels: {app.kubernetes.io/name: fedstride, app.kubernetes.io/component: results}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fedstride, app.kubernetes.io/component: results}
    spec:
      terminationGracePeriodSeconds: 1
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
        - name: results
          image: fedstride:local
          command: [sleep, infinity]
          env:
            - {name: FEDSTRIDE_STATE, value: /state/run}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /state}
      volumes:
        - name: state
          persistentVolumeClaim: {claimName: fedstride-coordinator}
