# Two nodes of eight GPUs, for Kubeflow's MPI operator:  kubectl apply -f mpijob.yaml
# Set the image and the bucket, and: kubectl create secret generic aws --from-file ~/.aws
# Fit the workers' CPUs, memory and disk to your nodes.
# The run resumes by itself after a container fails or a pod is deleted, as when a node is drained. A worker that its
# node evicts for lack of memory or disk fails the job: delete the job and apply it again, and the run resumes.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: goyal
spec:
  slotsPerWorker: 8
  sshAuthMountPath: /ssh
  launcherCreationPolicy: WaitForWorkersReady
  runPolicy:
    backoffLimit: 20
    cleanPodPolicy: Running
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      restartPolicy: OnFailure
      template:
        spec:
          containers:
            - name: launcher
              image: &image hvdtrain
              env: [{name: NVIDIA_VISIBLE_DEVICES, value: void}]  # or it would see GPUs that it has not asked for
              # `args`, since `command` would replace the image's entry point.
              args: [mpirun, -np, "16", --bind-to, none, python, -m, hvdtrain,
                     --recipe, goyal, --global-batch-size, "2048", --cache-size, 200GB,
                     --data, "s3://bucket/imagenet", --output, "s3://bucket/runs/goyal"]
              resources:
                requests: &launcher {cpu: 1, memory: 1Gi, ephemeral-storage: 1Gi}
                limits: *launcher
    Worker:
      replicas: 2
      restartPolicy: OnFailure  # the operator's default is Never, and it does not replace a pod that has failed
      template:
        spec:
          terminationGracePeriodSeconds: 120
          securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
          containers:
            - name: worker
              image: *image
              args: [sshd]
              readinessProbe:
                tcpSocket: {port: 2222}
              resources:
                # A node first evicts the pods that use more than they have requested. The cache counts as ephemeral
                # storage, and /dev/shm as memory. A GPU needs about 10 cores to decode its images.
                requests: &worker {nvidia.com/gpu: 8, cpu: 80, memory: 256Gi, ephemeral-storage: 250G}
                limits: *worker
              volumeMounts:
                # A file, since a worker that ssh starts does not get the container's variables.
                - {name: aws, mountPath: /home/trainer/.aws, readOnly: true}
                - {name: cache, mountPath: /home/trainer/.cache}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - {name: aws, secret: {secretName: aws}}
            - {name: cache, emptyDir: {sizeLimit: 220G}}
            - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}
