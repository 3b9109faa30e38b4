"""RabbitMQ: messages, the consumer, the bridge and the direct worker."""
