apiVersion: protocols.cognition.io/v1alpha1
kind: CognitionProtocol
metadata:
  name: handover
spec:
  rules:
    - name: ChangesReviewed
      description: Each edit is handed to another agent before the next push.
      when: {writes: ["src/*"]}
      requireAfter: {delegations: ["*"], where: event.target != trigger.agent}
      until: {commands: [git push]}
    - name: HandoverNamesTicket
      description: No hand-over omits the ticket number.
      when: {delegations: ["*"], where: "!event.text.matches('[A-Z]+-[0-9]+')"}
      maxCount: 0
