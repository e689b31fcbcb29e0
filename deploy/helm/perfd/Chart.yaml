apiVersion: v2
name: perfd
description: A daemon on every GPU node that reports the MFU of training runs to Prometheus
type: application
version: 0.2.0
appVersion: "0.2.0"
