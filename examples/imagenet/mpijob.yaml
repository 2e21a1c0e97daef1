# Two nodes of eight GPUs, for Kubeflow's MPI operator:  kubectl apply -f mpijob.yaml
# Set the image and the two claims. After a pod's loss, the launcher starts again and the run resumes.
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
                     --recipe, goyal, --data, /data, --global-batch-size, "2048", --output, /work/runs/goyal]
    Worker:
      replicas: 2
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
                limits: {nvidia.com/gpu: 8}
              volumeMounts:
                - {name: data, mountPath: /data, readOnly: true}
                - {name: work, mountPath: /work}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - {name: data, persistentVolumeClaim: {claimName: imagenet, readOnly: true}}
            - {name: work, persistentVolumeClaim: {claimName: hvdtrain-runs}}
            - {name: shm, emptyDir: {medium: Memory}}
