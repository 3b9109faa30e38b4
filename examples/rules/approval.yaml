apiVersion: protocols.cognition.io/v1alpha1
kind: CognitionProtocol
metadata:
  name: approval
spec:
  selector:
    matchLabels: {service.name: billing}
  rules:
    - name: LargePaymentApproved
      description: A payment above 500 needs an approval for the same invoice.
      when: {tools: [pay_invoice], where: event.arguments.amount > 500}
      requireBefore:
        tools: [ask_approver]
        where: event.arguments.invoice == trigger.arguments.invoice && event.result.approved
    - name: InvoicePaidOnce
      when: {tools: [pay_invoice], where: event.succeeded}
      maxCount: 1
      per: event.arguments.invoice
