apiVersion: v2
name: perfd
description: A daemon on every GPU node that reports the MFU of training runs to Prometheus
type: application
version: 0.1.0
appVersion: "0.1.0"
