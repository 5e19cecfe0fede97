# Lets the service out to the public web, for the fetch tool and the hosts that code may reach.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: public-web, namespace: sandbox}
spec:
  podSelector:
    matchLabels: {app: sandbox}
  policyTypes: [Egress]
  egress:
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except:  # add your pods', Services' and nodes' ranges, if they are not among these
              - 10.0.0.0/8
              - 100.64.0.0/10
              - 168.63.129.16/32
              - 169.254.0.0/16
              - 172.16.0.0/12
              - 192.0.0.0/24
              - 192.168.0.0/16
              - 198.18.0.0/15
      ports:
        - {port: 80, protocol: TCP}
        - {port: 443, protocol: TCP}
