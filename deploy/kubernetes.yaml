# One job in ps mode, for Kubernetes 1.29 or later. Push the image of deploy/Containerfile, name it
# below, and then:
#
#     openssl rand -hex 32 | kubectl create secret generic sparsemill --from-file=token=/dev/stdin
#     kubectl apply -f deploy/kubernetes.yaml
#     kubectl logs -f -l job-name=sparsemill,batch.kubernetes.io/job-completion-index=0
#
# The model is written to demo/model on the claim. For another run, delete the Job and change --out.
apiVersion: v1
kind: ConfigMap
metadata:
  name: sparsemill
data:
  job.yaml: |
    data:
      source: demo
    cluster:
      mode: ps
      servers: 1
      workers: 2
      # Pod 0 of the Job, within the Service.
      scheduler: sparsemill-0.sparsemill:7070
      # Long enough for every pod to be placed and to pull the image.
      timeout: 5m
---
apiVersion: v1
kind: Service
metadata:
  name: sparsemill
spec:
  clusterIP: None
  # The other pods must find pod 0 by name before it has passed a probe.
  publishNotReadyAddresses: true
  selector:
    job-name: sparsemill
  ports:
    - name: grpc
      port: 7070
---
# All pods share the run folder, so the storage class must offer ReadWriteMany. Most such
# classes ignore fsGroup. If the pods cannot write /runs, see deploy/kubernetes-chown.yaml.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sparsemill-runs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 10Gi
---
# Only the job's own pods may connect. This takes a network plugin that enforces policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sparsemill
spec:
  podSelector:
    matchLabels:
      job-name: sparsemill
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              job-name: sparsemill
      ports:
        - port: 7070
---
apiVersion: batch/v1
kind: Job
metadata:
  name: sparsemill
spec:
  completionMode: Indexed
  # Both are 1 + cluster.servers + cluster.workers: the scheduler, the servers and then the workers.
  completions: 4
  parallelism: 4
  # When one pod fails they all do, and the pods that replace them resume. This allows three restarts.
  # A limit for the whole Job would double the back-off once for each pod, up to ten minutes.
  backoffLimitPerIndex: 3
  maxFailedIndexes: 0
  podFailurePolicy:
    rules:
      # Bad settings or data.
      - action: FailJob
        onExitCodes: {operator: In, values: [2]}
  template:
    spec:
      subdomain: sparsemill
      restartPolicy: Never
      # A pod that is deleted or evicted has this long to save a checkpoint.
      terminationGracePeriodSeconds: 300
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # Otherwise every restart would open the private files on the claim to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: task
          image: sparsemill:0.1.0
          # With IPv6 pods, listen at "[::]:7070".
          args: [task, -c, /config/job.yaml, --out, /runs/demo, --resume, --listen, "0.0.0.0:7070"]
          env:
            # Downloaded data is kept on the claim.
            - name: XDG_CACHE_HOME
              value: /runs/cache
            - name: SPARSEMILL_TOKEN
              valueFrom:
                secretKeyRef: {name: sparsemill, key: token}
          ports:
            - name: grpc
              containerPort: 7070
          # A server answers once the whole job has joined, so this must outlast cluster.timeout.
          startupProbe:
            grpc:
              port: 7070
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 72
          # Stopping a pod restarts the whole job, so a busy pod gets a minute to answer.
          livenessProbe:
            grpc:
              port: 7070
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
            # This is short, as a pod that does not answer will not save a checkpoint either, and
            # its replacement must join within cluster.timeout.
            terminationGracePeriodSeconds: 30
          resources:
            requests:
              cpu: "2"
              memory: 2Gi
            limits:
              # A worker chooses its number of threads from this limit.
              cpu: "2"
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: config
              mountPath: /config
              readOnly: true
            - name: runs
              mountPath: /runs
            # Parquet in a zip or a gzip file is unpacked here.
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: config
          configMap:
            name: sparsemill
        - name: runs
          persistentVolumeClaim:
            claimName: sparsemill-runs
        - name: tmp
          emptyDir: {}
