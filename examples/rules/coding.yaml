apiVersion: protocols.cognition.io/v1alpha1
kind: CognitionProtocol
metadata:
  name: coding
spec:
  rules:
    - name: TestsBeforePush
      description: The tests pass after the last edit, and before each push.
      when: {commands: [git push]}
      requireBefore: {commands: [pytest, make test], where: event.succeeded}
      since: {writes: ["*"]}
    - name: NoForcePush
      when: {commands: [git push --force, git push -f]}
      maxCount: 0
